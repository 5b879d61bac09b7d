"""A model's training and validation data, recorded as digests that reveal neither pixels nor file names."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Self

from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint
from dotseg.core.nuclei.clicks import Clicks
from dotseg.core.settings import Settings
from dotseg.datamodules.nuclei.annotated_image import AnnotatedImage

# A sample digest is `<key>-<annotation digest>`, where the key covers the image, the box and the number of nuclei.
# dotseg 0.2 stored the key alone.
_SEPARATOR = "-"


class TrainingHistory(Settings):
    """The content of `history.json`."""

    learnt: tuple[str, ...] | None = ()  # digests of the training images; None if they are unknown
    judged: tuple[str, ...] = ()  # digests of the validation images
    lessons: tuple[str, ...] = ()  # sample digests of every image or region of either kind

    def was_trained_on(self, annotated_image: AnnotatedImage) -> bool:
        """Return whether the image's file was, or may have been, in a training set."""
        if self.learnt is None:
            return True
        return bool(self.learnt) and compute_image_digest(annotated_image) in self.learnt

    def select_new_samples(self, sample_digests: Iterable[str]) -> set[str]:
        """Return the digests of the samples that the model has not seen with their present annotations."""
        seen = set(self.lessons)
        return {digest for digest in sample_digests if digest not in seen and _get_sample_key(digest) not in seen}

    def add_training_run(
        self,
        training_images: Iterable[AnnotatedImage],
        validation_images: Iterable[AnnotatedImage],
        sample_digests: Iterable[str],
    ) -> Self:
        """Return the history after one more run. Training images accumulate; validation images are replaced."""
        training_digests = None
        if self.learnt is not None:
            training_digests = tuple(sorted({*self.learnt, *map(compute_image_digest, training_images)}))
        validation_digests = tuple(sorted(set(map(compute_image_digest, validation_images))))
        current_samples = set(sample_digests)
        current_keys = set(map(_get_sample_key, current_samples))
        other_samples = {digest for digest in self.lessons if _get_sample_key(digest) not in current_keys}
        samples = tuple(sorted(current_samples | other_samples))
        return type(self)(learnt=training_digests, judged=validation_digests, lessons=samples)


def compute_image_digest(annotated_image: AnnotatedImage) -> str:
    """Return a digest of the content of the image's file."""
    status = annotated_image.image_path.stat()
    return _compute_cached_digest(annotated_image.image_path, status.st_size, status.st_mtime_ns)


def compute_annotation_digest(clicks: Clicks) -> str:
    """Return a digest of the clicks' positions and classes that does not depend on their order."""
    return compute_fingerprint(sorted(zip(clicks.points_xy.tolist(), map(str.casefold, clicks.classes), strict=True)))


def compute_sample_digest(annotated_image: AnnotatedImage, nucleus_count: int, annotation_digest: str) -> str:
    """Return a digest of an image or box together with its annotations."""
    key = compute_fingerprint(compute_image_digest(annotated_image), annotated_image.box_xyxy, nucleus_count)
    return key + _SEPARATOR + annotation_digest


def _get_sample_key(sample_digest: str) -> str:
    return sample_digest.partition(_SEPARATOR)[0]


@cache
def _compute_cached_digest(path: Path, size_bytes: int, mtime_ns: int) -> str:
    """Cache the digest, since a slide takes seconds to read and has many regions."""
    return compute_file_digest(path)[:16]
