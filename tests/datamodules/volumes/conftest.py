"""Fixtures that write DICOM input and collect warnings."""

import logging

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate
from pydicom.uid import (
    CTImageStorage,
    EnhancedCTImageStorage,
    ExplicitVRLittleEndian,
    JPEG2000Lossless,
    RLELossless,
    generate_uid,
)

AXIAL = [1, 0, 0, 0, 1, 0]


def make_dataset(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


class DicomWriter:
    """Writes files of the patient Doe^Jane, with the id ID4711. Voxel arrays are (columns, rows, slices)."""

    voxels = np.random.default_rng(0).integers(-1000, 1000, (5, 6, 4)).astype(np.int16)

    def write_file(self, path, pixels=None, syntax=None, photometric="MONOCHROME2", **tags):
        dataset = make_dataset(SOPClassUID=CTImageStorage, SOPInstanceUID=generate_uid(), Modality="CT")
        dataset.update({"PatientName": "Doe^Jane", "PatientID": "ID4711", "SeriesInstanceUID": "1.2.1"} | tags)
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        if pixels is not None:
            dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, 16)
        if syntax == RLELossless:
            dataset.compress(syntax)
        elif syntax == JPEG2000Lossless:
            frames = np.ascontiguousarray(pixels).reshape(-1, *pixels.shape[-2:])
            dataset.PixelData = encapsulate(
                [imagecodecs.jpeg2k_encode(frame, 0, codecformat="j2k") for frame in frames]
            )
            dataset["PixelData"].VR = "OB"
            dataset.file_meta.TransferSyntaxUID = syntax
        path.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)

    def write_series(self, directory, voxels=None, z_mm=None, prefix="slice", first_number=None, **tags):
        """Write one file per slice, without a suffix and named in the reverse of their order."""
        voxels = self.voxels if voxels is None else voxels
        tags = {"ImageOrientationPatient": AXIAL, "PixelSpacing": [0.75, 0.5]} | tags
        for index, z in enumerate(range(0, 2 * voxels.shape[2], 2) if z_mm is None else z_mm):
            slice_tags = {"ImagePositionPatient": list(z) if np.ndim(z) else [0, 0, z]}
            if first_number is not None:
                slice_tags["InstanceNumber"] = first_number + index
            self.write_file(directory / f"{prefix}{99 - index}", voxels[..., index].T, **slice_tags, **tags)
        return directory

    def write_enhanced(self, path, frames, **tags):
        """Write one multi-frame file from (pixels, z_mm, functional groups) for each frame."""
        shared = make_dataset(
            PixelMeasuresSequence=[make_dataset(PixelSpacing=[0.75, 0.5])],
            PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=AXIAL)],
        )
        per_frame = [
            make_dataset(
                PlanePositionSequence=[make_dataset(ImagePositionPatient=[0, 0, z_mm])],
                **{keyword: [make_dataset(**values)] for keyword, values in groups.items()},
            )
            for _, z_mm, groups in frames
        ]
        self.write_file(
            path,
            np.stack([pixels.T for pixels, _, _ in frames]),
            SOPClassUID=EnhancedCTImageStorage,
            SharedFunctionalGroupsSequence=[shared],
            PerFrameFunctionalGroupsSequence=per_frame,
            **tags,
        )


@pytest.fixture(scope="session")
def dicom():
    return DicomWriter()


@pytest.fixture
def warnings_log(monkeypatch):
    """The text of the warnings that dotseg logs."""
    messages = []
    monkeypatch.setattr(logging.getLogger("dotseg"), "warning", lambda text, *args: messages.append(text % args))
    return messages
