"""Read and write model directories, which contain `weights.safetensors` and the model card `model.json`.

Loading a model executes no code. Training never modifies unrelated files in its output directory.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import nn

from halfmode.inference.training import get_rank_and_world_size
from halfmode.runtime.errors import InputError, OutputExistsError, suggest_name
from halfmode.runtime.file_format import build_format_header, compute_checksum, find_differing_keys, validate_file_type
from halfmode.runtime.inputs import translate_read_errors
from halfmode.runtime.outputs import StrPath, lock_output, write_atomically, write_text

CARD_FILENAME, WEIGHTS_FILENAME, CHECKPOINT_FILENAME = "model.json", "weights.safetensors", "checkpoint.safetensors"


def find_model_directory(model: StrPath, shipped_directory: Path) -> Path:
    """Resolve `model` to a directory: the path itself if it has a model card, otherwise a shipped model's."""
    shipped_names = [card.parent.name for card in shipped_directory.glob(f"*/{CARD_FILENAME}")]
    directory = Path(model)
    if (directory / CARD_FILENAME).exists():
        return directory
    if (directory / CHECKPOINT_FILENAME).exists():
        raise InputError(f"{directory} holds an unfinished training; run the same command again to finish it")
    if str(model) in shipped_names:
        return shipped_directory / directory
    raise InputError(
        f"'{model}' is neither a model directory nor a shipped model; {suggest_name(str(model), shipped_names)}"
    )


def read_card(directory: Path, file_type: str) -> dict[str, Any]:
    """Read the model card in `directory`, and validate its `file_type` and format version."""
    with translate_read_errors(directory / CARD_FILENAME, "a model card"):
        card = json.loads((directory / CARD_FILENAME).read_text(encoding="utf-8"))
        validate_file_type(directory, dict(card), file_type)
    return card


def load_weights(network: nn.Module, directory: Path, card: Mapping[str, Any]) -> None:
    """Load the weights into `network` and set eval mode. Verify the checksum of every file that `card` lists."""
    for name, expected_checksum in card.get("files", {}).items():
        _read_verified_bytes(directory / name, expected_checksum)
    try:
        network.load_state_dict(load(_read_verified_bytes(directory / WEIGHTS_FILENAME, card["weights_sha256"])))
    except (SafetensorError, RuntimeError) as error:
        raise InputError(
            f"{directory / WEIGHTS_FILENAME} does not match the network that {CARD_FILENAME} describes"
        ) from error
    network.eval()


def _read_verified_bytes(path: Path, expected_checksum: str) -> bytes:
    with translate_read_errors(path, "a model file"):
        contents = path.read_bytes()
    if compute_checksum(contents) != expected_checksum:
        raise InputError(
            f"{path} is damaged, or belongs to another model: its checksum differs from the one in {CARD_FILENAME}"
        )
    return contents


@contextmanager
def set_torch_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator in this block, for reproducible initial weights, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class TrainingDirectory:
    """The output directory of a training run.

    `training_specification` contains every setting that determines the model. `auxiliary_files` maps filenames to
    contents that are saved with the weights. The first stage and each of `later_stages` have separate checkpoints.
    """

    path: Path
    file_type: str
    training_specification: Mapping[str, Any]
    auxiliary_files: Mapping[str, bytes] = field(default_factory=dict)
    later_stages: Sequence[str] = ()

    def get_checkpoint_path(self, stage: str | None = None) -> Path:
        """Get the checkpoint path of `stage`, or of the first stage if `stage` is not in `later_stages`."""
        return self.path / (f"{stage}.{CHECKPOINT_FILENAME}" if stage in self.later_stages else CHECKPOINT_FILENAME)

    def _list_checkpoints(self) -> list[Path]:
        return [path for path in map(self.get_checkpoint_path, (None, *self.later_stages)) if path.exists()]

    @contextmanager
    def lock_for_training(self, overwrite: bool) -> Iterator[bool]:
        """Lock the directory, and yield whether it already contains the finished model.

        `overwrite` deletes checkpoints immediately, but an existing model remains until `save_model` replaces it.
        """
        if self.path.is_file():
            raise InputError(f"{self.path} is a file; the model output must be a directory")
        is_main_process = get_rank_and_world_size()[0] == 0
        with lock_output(self.path) if is_main_process else nullcontext():
            is_finished = (self.path / CARD_FILENAME).exists() and not self._list_checkpoints() and not overwrite
            if is_finished and self._read_existing_card():
                self._validate_same_specification()
            elif is_main_process:
                self._validate_file_ownership()
            if overwrite and is_main_process:
                for checkpoint in self._list_checkpoints():
                    checkpoint.unlink()
            yield is_finished

    def _validate_same_specification(self) -> None:
        stored, requested = (
            read_card(self.path, self.file_type)["request"],
            json.loads(json.dumps(self.training_specification)),
        )
        if differing_keys := find_differing_keys(stored, requested):
            raise OutputExistsError(
                f"{self.path} holds a model trained with a different {', '.join(differing_keys)}; "
                "choose another name, or replace it with --overwrite"
            )

    def _validate_file_ownership(self) -> None:
        """Raise `OutputExistsError` if saving the model would replace a file that halfmode did not write."""
        card, checkpoints, auxiliary_paths = (
            self._read_existing_card(),
            self._list_checkpoints(),
            self._list_existing_auxiliary_files(),
        )
        ownership = {path: _is_checkpoint(path) for path in checkpoints}
        ownership[self.path / CARD_FILENAME] = bool(card)
        # A run that was killed after writing the weights and before writing the card still has its checkpoint.
        ownership[self.path / WEIGHTS_FILENAME] = bool(card) or any(map(_is_checkpoint, checkpoints))
        for name, contents in self.auxiliary_files.items():
            path = self.path / name
            ownership[path] = path in auxiliary_paths or (path.is_file() and path.read_bytes() == contents)
        if foreign_names := [path.name for path, is_owned in ownership.items() if path.exists() and not is_owned]:
            raise OutputExistsError(
                f"{self.path} holds {', '.join(foreign_names)}, which this model would replace and halfmode did not "
                f"write; move {'them' if len(foreign_names) > 1 else 'it'} away, or choose another directory"
            )

    def _read_existing_card(self) -> dict[str, Any]:
        """Read the model card. Return {} if it is missing, unreadable or not written by halfmode."""
        try:
            card = json.loads((self.path / CARD_FILENAME).read_bytes())
        except OSError, ValueError:
            return {}
        return card if isinstance(card, dict) and "halfmode_version" in card else {}

    def _list_existing_auxiliary_files(self) -> list[Path]:
        """List the existing model's auxiliary files that have not been modified since it was saved."""
        card = self._read_existing_card()
        if "files" not in card:  # older cards name their files under "request", without checksums
            return [
                self.path / name for name in self.auxiliary_files if json.dumps(name) in json.dumps(card.get("request"))
            ]
        checksums = {self.path / Path(name).name: expected for name, expected in card["files"].items()}
        return [path for path in checksums if path.is_file() and compute_checksum(path.read_bytes()) == checksums[path]]

    def save_model(self, network: nn.Module, card: Mapping[str, Any]) -> None:
        """Save the model on rank 0, and delete the checkpoints. The card is written last, and marks completion."""
        if get_rank_and_world_size()[0] != 0:
            return
        self._validate_file_ownership()
        obsolete_paths = [
            path for path in self._list_existing_auxiliary_files() if path.name not in self.auxiliary_files
        ]
        weights = save({name: value.cpu().contiguous() for name, value in network.state_dict().items()})
        for name, contents in {**self.auxiliary_files, WEIGHTS_FILENAME: weights}.items():
            with write_atomically(self.path / name, overwrite=True) as temporary_path:
                temporary_path.write_bytes(contents)
        checksums = {name: compute_checksum(contents) for name, contents in self.auxiliary_files.items()}
        complete_card = {
            **build_format_header(self.file_type),
            **card,
            "files": checksums,
            "weights_sha256": compute_checksum(weights),
        }
        write_text(
            self.path / CARD_FILENAME, json.dumps(complete_card, indent=1, allow_nan=False) + "\n", overwrite=True
        )
        for path in (*obsolete_paths, *self._list_checkpoints()):
            path.unlink()


def _is_checkpoint(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return "halfmode_version" in (file.metadata() or {}).get("about", "")
    except OSError, SafetensorError:
        return False
