"""What this build runs on."""

from microtorch._kernels import runtime


def show_config() -> None:
    """Print the instruction set, the OpenMP version and the number of threads."""
    print(f"instruction set: {runtime.get_instruction_set()} (available: {', '.join(runtime.INSTRUCTION_SETS)})")
    print(f"OpenMP: {runtime.OPENMP or 'none, so kernels run on one thread'}")
    print(f"threads: {runtime.get_num_threads()}")
