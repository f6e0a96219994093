"""Logs for TensorBoard, which the `tensorboard` package writes."""

import io
import os
import socket
import time
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.hparams import summary_v2
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from microtorch.core.tensor import Tensor

__all__ = ["FileWriter", "SummaryWriter"]

Summary = summary_pb2.Summary
Step = int | None
Time = float | None


def _array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)
    return np.asarray(values)


def _scalar(tag: str, value: Any) -> Any:
    if (array := _array(value)).size != 1:
        raise ValueError(f"add_scalar: expected one number for {tag!r}, got the shape {array.shape}")
    return Summary(value=[Summary.Value(tag=tag, simple_value=float(array.item()))])


def _picture(images: np.ndarray, formats: str) -> np.ndarray:
    """Bytes by height, width and channel. Floats go from 0 to 1, and a batch is laid out in rows of eight."""
    if images.ndim != len(formats) or not {"H", "W"} <= set(formats) <= set("NHWC"):
        raise ValueError(f"add_image: an array of shape {images.shape} does not have the dataformats {formats!r}")
    order = formats + "".join(axis for axis in "NC" if axis not in formats)
    images = images.reshape(*images.shape, *[1] * (4 - images.ndim)).transpose([order.index(axis) for axis in "NHWC"])
    count, height, width, channels = images.shape
    columns = min(count, 8)
    grid = np.zeros((-(-count // columns) * columns, height, width, 3 if channels == 1 else channels), np.uint8)
    grid[:count] = images if images.dtype == np.uint8 else (images.astype(np.float32) * 255).clip(0, 255)
    return grid.reshape(-1, columns, *grid.shape[1:]).swapaxes(1, 2).reshape(-1, columns * width, grid.shape[-1])


def hparams(hparam_dict: Mapping[str, Any], metric_dict: Mapping[str, Any], hparam_domain_discrete: Any = None) -> Any:
    """The summaries of an experiment, of a run's start and of its end."""
    values = {
        name: _array(x).item() if isinstance(x, Tensor) else x for name, x in hparam_dict.items() if x is not None
    }
    domains = {name: summary_v2.Discrete(choices) for name, choices in (hparam_domain_discrete or {}).items()}
    settings = [summary_v2.HParam(name, domains.get(name)) for name in values]
    experiment = summary_v2.hparams_config_pb(settings, [summary_v2.Metric(name) for name in metric_dict])
    return experiment, summary_v2.hparams_pb(values), Summary()


class FileWriter:
    """One file of events in a folder."""

    def __init__(self, log_dir: Any, max_queue: int = 10, flush_secs: float = 120, filename_suffix: str = "") -> None:
        self.event_writer = EventFileWriter(str(log_dir), max_queue, flush_secs, filename_suffix)
        self.flush, self.close = self.event_writer.flush, self.event_writer.close

    def add_event(self, event: Any, step: Step = None, walltime: Time = None) -> None:
        """Write an event at this step and time."""
        event.wall_time, event.step = time.time() if walltime is None else walltime, int(0 if step is None else step)
        self.event_writer.add_event(event)

    def add_summary(self, summary: Any, global_step: Step = None, walltime: Time = None) -> None:
        """Write a summary."""
        self.add_event(event_pb2.Event(summary=summary), global_step, walltime)


class SummaryWriter:
    """Writes numbers, histograms, images, text and settings under `log_dir`, by default a new folder in `runs`."""

    def __init__(
        self,
        log_dir: Any = None,
        comment: str = "",
        purge_step: Step = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        self.log_dir = log_dir or os.path.join(
            "runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        )
        self._options, self.all_writers = (max_queue, flush_secs, filename_suffix), dict[str, FileWriter]()
        writer = self._get_file_writer()
        if purge_step is not None:  # TensorBoard hides what an earlier run logged from this step on
            writer.add_event(event_pb2.Event(session_log={"status": event_pb2.SessionLog.START}), purge_step)

    def _get_file_writer(self, folder: str = "") -> FileWriter:
        if folder not in self.all_writers:
            self.all_writers[folder] = FileWriter(os.path.join(self.log_dir, folder), *self._options)
        return self.all_writers[folder]

    def _add(self, tag: str, step: Step, walltime: Time, **value: Any) -> None:
        self._get_file_writer().add_summary(Summary(value=[Summary.Value(tag=tag, **value)]), step, walltime)

    def get_logdir(self) -> Any:
        """Return the folder."""
        return self.log_dir

    def add_scalar(self, tag: str, scalar_value: Any, global_step: Step = None, walltime: Time = None) -> None:
        """Add a point to a curve."""
        self._get_file_writer().add_summary(_scalar(tag, scalar_value), global_step, walltime)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: Step = None, walltime: Time = None
    ) -> None:
        """Add a point to each of several curves that share a chart."""
        for tag, value in tag_scalar_dict.items():
            writer = self._get_file_writer(f"{main_tag.replace('/', '_')}_{tag}")
            writer.add_summary(_scalar(main_tag, value), global_step, walltime)

    def add_histogram(
        self, tag: str, values: Any, global_step: Step = None, bins: Any = "tensorflow", walltime: Time = None
    ) -> None:
        """Add a histogram. `bins` is as in NumPy; by default each is a tenth wider than the last, away from zero."""
        values = _array(values).astype(np.float64).ravel()
        if isinstance(bins, str) and bins == "tensorflow":
            edges = 1e-12 * 1.1 ** np.arange(774)
            bins = np.concatenate([-edges[::-1], [0], edges])
        counts, limits = np.histogram(values, bins)
        if not counts.any():
            raise ValueError(f"add_histogram: {tag!r} has no finite values")
        first, last = counts.nonzero()[0][[0, -1]]
        found = {"min": values.min(), "max": values.max(), "num": len(values), "sum": values.sum()}
        buckets = {"bucket_limit": limits[first : last + 2].tolist(), "bucket": [0, *counts[first : last + 1].tolist()]}
        self._add(tag, global_step, walltime, histo={**found, **buckets, "sum_squares": np.square(values).sum()})

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Step = None, walltime: Time = None, dataformats: str = "CHW"
    ) -> None:
        """Add an image of bytes, or of floats from 0 to 1. This needs Pillow."""
        from PIL import Image

        picture = _picture(_array(img_tensor), dataformats.upper())
        Image.fromarray(picture).save(encoded := io.BytesIO(), "PNG")
        image = dict(zip(("height", "width", "colorspace"), picture.shape), encoded_image_string=encoded.getvalue())
        self._add(tag, global_step, walltime, image=image)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Step = None, walltime: Time = None, dataformats: str = "NCHW"
    ) -> None:
        """Add a batch of images, as one grid."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self, tag: str, figure: Any, global_step: Step = None, close: bool = True, walltime: Time = None
    ) -> None:
        """Add a Matplotlib figure, or a list of them."""
        from matplotlib import pyplot
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        pictures = []
        for each in figure if isinstance(figure, list) else [figure]:
            (canvas := FigureCanvasAgg(each)).draw()
            pictures.append(np.array(canvas.buffer_rgba())[..., :3])
            if close:
                pyplot.close(each)
        self.add_image(tag, np.stack(pictures), global_step, walltime, "NHWC")

    def add_text(self, tag: str, text_string: str, global_step: Step = None, walltime: Time = None) -> None:
        """Add Markdown."""
        shape = {"dim": [{"size": 1}]}
        text = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[text_string.encode()], tensor_shape=shape)
        self._add(
            f"{tag}/text_summary", global_step, walltime, tensor=text, metadata={"plugin_data": {"plugin_name": "text"}}
        )

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: Step = None,
    ) -> None:
        """Add a run's settings and results, in a folder of its own."""
        with SummaryWriter(os.path.join(self.log_dir, run_name or str(time.time()))) as run:
            for summary in hparams(hparam_dict, metric_dict, hparam_domain_discrete):
                run._get_file_writer().add_summary(summary, global_step)
            for name, value in metric_dict.items():
                run.add_scalar(name, value, global_step)

    def _skip(self, *args: Any, **kwargs: Any) -> None:
        """Warn, and write nothing."""
        warnings.warn("SummaryWriter: graphs, embeddings, curves, audio, video and meshes are not logged", stacklevel=2)

    add_graph = add_embedding = add_pr_curve = add_custom_scalars = add_audio = add_video = add_mesh = _skip

    def flush(self) -> None:
        """Write all that is waiting."""
        for writer in self.all_writers.values():
            writer.flush()

    def close(self) -> None:
        """Write all that is waiting, and close the files. Adding more opens new ones."""
        while self.all_writers:
            self.all_writers.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
