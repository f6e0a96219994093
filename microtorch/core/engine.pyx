"""The backward pass. It never recurses, and of the ops it needs only to add, sum and copy."""

import os
from threading import get_ident

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.ref cimport PyObject
from cpython.tuple cimport PyTuple_New

from microtorch.core.attributes import device, layout
from microtorch.core.seam import OPERATIONS
from microtorch.core.tensor import describe, type_name
from microtorch.formulas import arithmetic

from microtorch.core.primitive cimport Primitive, check_memory
from microtorch.core.seam cimport Composite
from microtorch.core.tensor cimport (
    AccumulateGrad, Edge, Node, Pending, Recorder, TensorBase, ThreadState, form_of, noted, put, same_shape,
    thread_state,
)

cnp.import_array()


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(PyObject* value)

cdef extern from *:
    "static __thread int passes_running;"
    int passes_running  # in this thread: a custom Function's backward may start another

cdef object STRIDED = layout.strided
cdef dict callbacks = {}  # by thread
cdef Primitive add_into = Primitive("Accumulate", arithmetic.add, writes="a")


@cython.final
cdef class Lock:
    cdef cython.pymutex mutex


cdef Lock accumulating = Lock()  # threads may share parameters, and kernels release the GIL


def _forget_other_threads():
    """They do not live on in a forked child, so what they held would be held for ever."""
    global accumulating
    accumulating = Lock()
    for thread in callbacks.keys() - {get_ident()}:
        del callbacks[thread]


os.register_at_fork(after_in_child=_forget_other_threads)


@cython.final
@cython.no_gc  # tasks form no cycles, and a long graph has very many
@cython.freelist(64)
cdef class Task:
    """A node's part in one backward pass."""

    cdef Node node
    cdef list grads  # the sum so far, for each output
    cdef tuple targets  # a Task or None, for each edge
    cdef list captures  # (output, place among the requested inputs)
    cdef Py_ssize_t waiting
    cdef bint runs  # a gradient that is wanted lies beyond this node


cdef Task task_for(dict tasks, Node node, list unexplored):
    cdef Task task = tasks.get(node)
    if task is None:
        task = tasks[node] = Task.__new__(Task)
        task.node, task.grads, task.targets = node, [None] * node.outputs, ()
        if node.edges:
            unexplored.append(task)
    return task


cdef list schedule(dict tasks, list roots):
    """Every node behind these edges, each after all that feed it. A leaf comes as early as it can."""
    cdef list stack = [], order = []
    cdef Task task, target
    cdef Edge edge
    cdef tuple targets
    cdef Py_ssize_t i
    for edge in roots:
        task_for(tasks, edge.node, stack)
    cdef list starts = list(tasks.values())
    while stack:
        task = stack.pop()
        targets, i = PyTuple_New(len(task.node.edges)), 0
        for edge in task.node.edges:
            target = None if edge is None else task_for(tasks, edge.node, stack)
            put(targets, i, target)
            i += 1
            if target is not None:
                target.waiting += 1
        task.targets = targets
    stack = [task for task in starts if not task.waiting]
    while stack:
        task = stack.pop()
        order.append(task)
        for target in task.targets:
            if target is not None:
                target.waiting -= 1
                if not target.waiting:
                    (<list>stack if target.node.edges else <list>order).append(target)
    return order


cdef inline bint wanted(Task task) noexcept:
    return task is not None and (task.runs or task.captures is not None)


cdef inline bint has_sole_use(TensorBase tensor) except -1:
    """Whether a tensor is all that can reach its array's memory. A recorder also holds the values that it owes."""
    if type(tensor._array) is Pending and (<Pending>tensor._array).array is None:
        if (<Pending>tensor._array).is_shared or (<Pending>tensor._array).debt is not None:
            return False
        return references(<PyObject*>tensor._array) == 2
    if type(tensor._array) is Pending:
        tensor._array = (<Pending>tensor._array).array
    if references(<PyObject*>tensor._array) != 1:
        return False
    array = tensor._array
    return cnp.PyArray_BASE(<cnp.ndarray>array) == NULL if type(array) is cnp.ndarray else array.base is None


cdef bint is_spare(list holder, Py_ssize_t index) except -1:
    """Whether nothing but this list can see the tensor or its memory, so that we may keep it or add into it."""
    cdef PyObject* item = PyList_GET_ITEM(holder, index)
    return (
        references(item) == 1
        and references(<PyObject*>(<TensorBase>item).version) == 1
        and not (<TensorBase>item).tracked
        and (<TensorBase>item)._batch is None
        and (<TensorBase>item).layout is STRIDED
        and has_sole_use(<TensorBase>item)
    )


cdef TensorBase unbroadcast(TensorBase grad, tuple shape, Node source):
    cdef Py_ssize_t i, extra = len(grad._shape) - len(shape)
    cdef tuple axes = ()
    cdef bint fits = extra >= 0
    for i in range(len(grad._shape) if fits else 0):
        if i < extra or shape[i - extra] != grad._shape[i]:
            axes += (i,)
            fits &= i < extra or shape[i - extra] == 1
    if not fits:
        raise RuntimeError(f"{source.name()}: gave a gradient that is {describe(grad)} for shape {shape}")
    grad = (<Primitive?>OPERATIONS["Sum"]).call((grad, axes, extra == 0))
    return grad if same_shape(grad._shape, shape) else grad.reshape(shape)


cdef TensorBase conform(value, Edge edge, Node source):
    """Give a gradient the shape, dtype and device of the tensor that it belongs to."""
    if not isinstance(value, TensorBase):
        raise TypeError(f"{source.name()}: a gradient must be a Tensor or None, not {type_name(value)}")
    cdef TensorBase grad = <TensorBase>value
    if not same_shape(grad._shape, edge.shape):
        grad = unbroadcast(grad, edge.shape, source)
    if grad.dtype is not edge.dtype or grad._backend is not edge.backend:
        grad = grad.to(device(edge.backend.kind, edge.backend.index), edge.dtype)
    return grad


cdef inline bint is_contiguous(array) except -1:
    return cnp.PyArray_IS_C_CONTIGUOUS(array) if type(array) is cnp.ndarray else array.flags.c_contiguous


cdef int deliver(Task task, int output, TensorBase grad) except -1:
    if task.grads[output] is None:
        task.grads[output] = grad
    elif not grad.tracked and grad._batch is None and grad.layout is STRIDED and is_spare(task.grads, output):
        add_into.call((task.grads[output], grad))
    else:
        task.grads[output] = task.grads[output] + grad
    return 0


cdef int accumulate(TensorBase tensor, list grads, int output) except -1:
    """Add to `tensor.grad`, which never shares memory with anything else."""
    tensor = noted(tensor, "add to grad")
    cdef bint spare = is_spare(grads, output)
    cdef TensorBase grad = grads[output], total = tensor.gradient
    if not same_shape(grad._shape, tensor._shape) or grad.dtype is not tensor.dtype or (
        grad._backend is not tensor._backend
    ):
        raise RuntimeError(f"backward: a tensor became {describe(tensor)} after it was used as {describe(grad)}")
    if grad._batch is not None and tensor._batch is None:
        raise RuntimeError("backward: under vmap, one tensor's grad cannot hold a batch of gradients; use func.grad")
    if total is not None:
        if thread_state().no_grad and not total.tracked and total.layout is STRIDED and grad.layout is STRIDED:
            add_into.call((total, grad))
        else:
            tensor.gradient = total + grad
    elif spare and is_contiguous(form_of(grad)):
        tensor.gradient = grad
    elif grad.tracked or grad.layout is not STRIDED:
        tensor.gradient = grad.clone()
    else:
        tensor.gradient = OPERATIONS["Clone"](grad, True)
    return 0


cdef int run_hooks(Task task) except -1:
    cdef TensorBase before
    for output, hooks in list(task.node.hooks.items()):
        for hook in list(hooks.values()) if task.grads[output] is not None else ():
            before = task.grads[output]
            after = hook(before)
            if after is None:
                continue
            if not isinstance(after, TensorBase):
                raise TypeError(f"hook: expected a Tensor or None, got {type_name(after)}")
            if describe(after) != describe(before):
                raise RuntimeError(f"hook: changed a gradient from {describe(before)} to {describe(after)}")
            task.grads[output] = after
    return 0


cdef int store(Task task) except -1:
    """Fill in `grad` on the tensors that asked for it: a leaf, or those that called `retain_grad`."""
    cdef AccumulateGrad sink
    cdef Lock lock = accumulating
    if type(task.node) is AccumulateGrad:
        sink = <AccumulateGrad>task.node
        leaf = sink.leaf()
        if leaf is not None and task.grads[0] is not None and (<TensorBase>leaf).tracked:
            with lock.mutex:
                accumulate(leaf, task.grads, 0)
            for hook in list(sink.after_hooks.values()) if sink.after_hooks else ():
                hook(leaf)
    elif task.node.retained:
        for output, reference in list(task.node.retained.items()):
            tensor = reference()
            if tensor is not None and task.grads[output] is not None:
                with lock.mutex:
                    accumulate(tensor, task.grads, output)
    return 0


cdef int check_destinations(Task task) except -1:
    """Refuse a `grad` that `store` would add into and cannot."""
    if type(task.node) is AccumulateGrad:
        return check_destination((<AccumulateGrad>task.node).leaf())
    for reference in list(task.node.retained.values()) if task.node.retained else ():
        check_destination(reference())
    return 0


cdef inline int check_destination(TensorBase tensor) except -1:
    if tensor is not None and tensor.gradient is not None and tensor.tracked and not tensor.gradient.tracked:
        check_memory("backward", tensor.gradient)
    return 0


def _run_node(Node node not None, list grads not None, list needs not None):
    node.check()  # a checkpoint runs nodes that are in no pass of their own
    return node.run(grads, needs)


cdef Composite run_node = Composite("Backward", _run_node)  # so that a transform can see whose gradient is being found


cdef int propagate(Task task) except -1:
    cdef Node node = task.node
    cdef Edge edge
    cdef Py_ssize_t i
    for grad in task.grads:
        if grad is not None:
            break
    else:
        return 0
    node.check()
    cdef list needs = [False] * len(task.targets), given
    for i in range(len(needs)):
        if wanted(<Task>task.targets[i]):
            needs[i] = True
    if thread_state().transforms == NULL:
        given = node.run(task.grads, needs)
    else:
        given = run_node.call((node, task.grads, needs), None)
    task.grads = grad = None
    for i in range(len(needs)):
        if needs[i] is True and given[i] is not None:
            edge = <Edge>node.edges[i]
            deliver(<Task>task.targets[i], edge.output, conform(given[i], edge, node))
            given[i] = None
    return 0


def after_backward(callback):
    """From a hook: call this once the thread's outermost backward pass has succeeded. Return whether it is new."""
    cdef list queued = callbacks.setdefault(get_ident(), [])
    if callback in queued:
        return False
    queued.append(callback)
    return True


cdef Recorder start_deferring(list order):
    """Where `compile` saw part of the forward pass, start its recorder again and return it."""
    cdef Task task
    for task in order:
        if task.node.recorder is not None:
            return task.node.recorder if task.node.recorder.start() else None
    return None


def run_backward(
    list outputs not None, list grads not None, list inputs, bint retain_graph, bint create_graph, bint stores
):
    """Send `grads` back from `outputs`, as far as `inputs` or, if that is None, every leaf.

    With `stores`, add to the `grad` of each. Otherwise return their gradients, None for any not reached.
    Either way, a tensor on the way that has called `retain_grad` gets its `grad`.
    """
    global passes_running
    cdef TensorBase tensor
    cdef Task task, target
    cdef Edge edge
    cdef dict tasks = {}
    for tensor in outputs + (inputs or []):
        if tensor is None or not tensor.needs_grad():
            raise RuntimeError("backward: expected tensors that require grad")
    cdef list roots = [tensor.gradient_edge() for tensor in outputs]
    cdef list order = schedule(tasks, roots), found = [None] * len(inputs or ())
    for place, tensor in enumerate(inputs or ()):
        task = tasks.get(tensor.gradient_edge().node)
        if task is not None:
            task.captures = [*(task.captures or ()), (tensor.edge.output, place)]

    cdef ThreadState* state = thread_state()
    cdef bint no_grad = state.no_grad
    cdef Py_ssize_t i
    cdef Recorder deferring = start_deferring(order)
    passes_running += 1
    try:
        # Find what is freed or changed before any `grad` is touched.
        for task in reversed(order):
            task.runs = inputs is None
            if inputs is not None:
                for target in task.targets:
                    task.runs |= wanted(target)
            if task.runs:
                task.node.check()
            if wanted(task) and not create_graph and (stores or task.node.retained):
                check_destinations(task)
        state.no_grad = not create_graph
        for edge, grad in zip(roots, grads):
            deliver(tasks[edge.node], edge.output, conform(grad, edge, edge.node))
        for i in range(len(order)):
            task = <Task>order[i]
            if wanted(task):
                if task.node.hooks:
                    run_hooks(task)
                for output, place in () if stores else task.captures or ():
                    found[place] = task.grads[output]
                if stores or task.node.retained:
                    store(task)
            if task.runs and task.node.edges:
                propagate(task)
                if not retain_graph:
                    task.node.release()
            task.grads = task.targets = None
    finally:
        state.no_grad = no_grad
        passes_running -= 1
        queued = callbacks.pop(get_ident(), ()) if callbacks and not passes_running else ()
        for task in order:  # so that freeing a long chain of tasks does not recurse
            task.targets = None
        if deferring is not None:
            deferring.stop()
    for callback in queued:
        callback()
    return found
