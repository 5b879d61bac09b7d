"""The base of every datamodule: a reproducible stream of random training samples, for any number of ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

from dotseg.core.files import PathLike, to_optional_path


class RandomSampleDataset(Dataset[Any], ABC):
    """Sample i depends on the seed and on i alone, so workers, ranks and resumes do not change it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def __getitem__(self, index: int) -> Any:
        return self.draw_sample(np.random.default_rng([self.seed, index]))

    @abstractmethod
    def draw_sample(self, rng: np.random.Generator) -> Any:
        """Return one sample, using no source of randomness but `rng`."""

    def collate_samples(self, samples: list[Any]) -> Any:
        """Combine samples into a batch."""
        return default_collate(samples)

    def make_batches(self, batch_count: int, batch_size: int) -> list[Any]:
        """Return the first batches of the stream, as a fixed validation set."""
        return [
            self.collate_samples([self[batch_index * batch_size + index] for index in range(batch_size)])
            for batch_index in range(batch_count)
        ]


class StreamDataModule(pl.LightningDataModule, ABC):
    """An epoch is `steps_per_epoch` batches of new samples. Every rank validates on all held-out cases.

    `batch_size` counts the samples of all ranks together. `count_batch_shards` describes how they are divided.
    """

    def __init__(self, batch_size: int, steps_per_epoch: int, workers: int, seed: int, cache: PathLike | None) -> None:
        """`cache` is the directory for the decoded images. By default it is a temporary one."""
        super().__init__()
        self.batch_size = batch_size
        self.steps_per_epoch = steps_per_epoch
        self.workers = workers
        self.seed = seed
        self.cache = to_optional_path(cache)
        self.samples: RandomSampleDataset | None = None
        self.validation: Sequence[Any] = ()

    @abstractmethod
    def make_samples(self, cache: Path) -> RandomSampleDataset:
        """Create the training data set, with its arrays stored in the directory `cache`."""

    @abstractmethod
    def make_validation(self, cache: Path) -> Sequence[Any]:
        """Create the validation batches, with any arrays stored in the directory `cache`."""

    @abstractmethod
    def make_prediction(self) -> Sequence[Any]:
        """Create the prediction batches, of one input each."""

    def setup(self, stage: str = "fit") -> None:
        """Decode the training and validation data, once."""
        if stage == "predict" or self.samples is not None:
            return
        if self.cache is None:
            self._temporary_directory = TemporaryDirectory()
            self.cache = Path(self._temporary_directory.name)
        self.samples = self.make_samples(self.cache / "training")
        self.validation = self.make_validation(self.cache / "validation")

    def train_dataloader(self) -> DataLoader[Any]:
        """Return this rank's batches, continuing from the Trainer's global step."""
        self.setup()
        assert self.samples is not None
        sampler = _ResumableSampler(self.trainer, self.batch_size, self.steps_per_epoch)
        return DataLoader(
            self.samples,
            batch_size=sampler.batch_size_per_rank,
            sampler=sampler,
            collate_fn=self.samples.collate_samples,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            worker_init_fn=_disable_opencv_threads,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
        )

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        """Return all validation batches, on every rank."""
        self.setup()
        if not self.validation:
            return []
        batches: Any = self.validation
        # Lightning would divide any other sampler among the ranks, and repeat cases to make the parts equal.
        sampler: DistributedSampler[int] = DistributedSampler(batches, num_replicas=1, rank=0, shuffle=False)
        return DataLoader(batches, batch_size=None, sampler=sampler, collate_fn=_collate_identity)

    def predict_dataloader(self) -> DataLoader[Any]:
        """Return one batch per input."""
        batches: Any = self.make_prediction()
        return DataLoader(batches, batch_size=None, collate_fn=_collate_identity)


def count_batch_shards(batch_size: int, rank_count: int) -> int:
    """Return the number of equal shards of a batch. Rank r loads shard r % count, so that all have equal weight."""
    return math.gcd(batch_size, rank_count)


def _collate_identity(batch: Any) -> Any:
    return batch


def _disable_opencv_threads(worker_id: int) -> None:
    cv2.setNumThreads(0)  # every worker would otherwise start a thread per core


class _ResumableSampler(DistributedSampler[int]):
    """This rank's sample indices for one epoch, starting at the Trainer's global step.

    It subclasses DistributedSampler because Lightning replaces a sampler of any other class.
    """

    def __init__(self, trainer: pl.Trainer | None, batch_size: int, steps_per_epoch: int) -> None:
        rank_count = trainer.world_size if trainer else 1
        rank = trainer.global_rank if trainer else 0
        self.trainer = trainer
        self.steps_per_epoch = steps_per_epoch
        self.batch_size = batch_size
        self.batch_size_per_rank = batch_size // count_batch_shards(batch_size, rank_count)
        indices: Any = range(steps_per_epoch * self.batch_size_per_rank * rank_count)
        super().__init__(indices, rank_count, rank, shuffle=False)

    def __iter__(self) -> Iterator[int]:
        if self.trainer:
            first_step = self.trainer.global_step * self.trainer.accumulate_grad_batches
        else:
            first_step = self.epoch * self.steps_per_epoch
        for step in range(first_step, first_step + self.steps_per_epoch):
            start = step * self.batch_size + self.rank * self.batch_size_per_rank % self.batch_size
            yield from range(start, start + self.batch_size_per_rank)
