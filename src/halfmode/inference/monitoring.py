"""The progress records of a training run, and their delivery to a callback and to TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from halfmode.runtime.errors import InputError
from halfmode.runtime.outputs import StrPath, validate_writable


@dataclass(frozen=True)
class TrainingProgress:
    """The state of a training run, as a callback receives it at each hundredth of the budget and each validation.

    Attributes:
        views: The number of training samples so far, counting repeats.
        seconds: The training time so far.
        learning_rate: The learning rate of the last step.
        training_loss: The mean loss of the steps since the previous record.
        validation_loss: The loss on held-out data, or None if there was no validation at this step.
    """

    views: int
    seconds: float
    learning_rate: float
    training_loss: float
    validation_loss: float | None


TrainingCallback = Callable[[TrainingProgress], object]


def validate_log_directory(log_directory: StrPath | None) -> None:
    """Raise `InputError` if TensorBoard logs cannot be written to `log_directory`. None requests no logs."""
    if log_directory is None:
        return
    if find_spec("tensorboard") is None:
        raise InputError("log_directory requires TensorBoard; install halfmode with the extra 'tensorboard'")
    if Path(log_directory).is_file():
        raise InputError(f"log_directory is {log_directory}, which is a file; it must be a directory")
    validate_writable(Path(log_directory))


@contextmanager
def open_monitor(callback: TrainingCallback | None, log_directory: StrPath | None) -> Iterator[TrainingCallback]:
    """Yield a function that logs a record to TensorBoard in `log_directory` and passes it to `callback`."""
    if log_directory is None:
        yield callback or (lambda _: None)
        return
    validate_log_directory(log_directory)
    from torch.utils.tensorboard import SummaryWriter

    def log_progress(progress: TrainingProgress) -> None:
        writer.add_scalar("learning_rate", progress.learning_rate, progress.views)
        writer.add_scalar("loss/training", progress.training_loss, progress.views)
        if progress.validation_loss is not None:
            writer.add_scalar("loss/validation", progress.validation_loss, progress.views)
        if callback is not None:
            callback(progress)

    with closing(SummaryWriter(str(log_directory), flush_secs=10)) as writer:
        yield log_progress
