"""Decoding of DICOM pixel data."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dotseg.core.errors import wrap_read_errors
from dotseg.datamodules.volumes.dicom_headers import Frame

_PIXEL_ENCODING_KEYWORDS = (
    *("Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "PixelData"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"),
)


def read_frames(frames: Sequence[Frame]) -> np.ndarray:
    """Return (frames, rows, columns) float32 values in physical units, with each frame's own rescale applied.

    MONOCHROME1, windows and presentation LUTs describe a display, so they are not applied.
    """
    indices_by_path = defaultdict(list)
    for index, frame in enumerate(frames):
        indices_by_path[frame.path].append(index)
    values = np.empty((len(frames), *frames[0].size), np.float32)
    for path, indices in indices_by_path.items():
        stored = read_stored_values(path)
        for index in indices:
            slope, intercept = frames[index].rescale
            values[index] = stored[frames[index].index] * slope + intercept
    return values


def read_stored_values(path: Path) -> np.ndarray:
    """Return the (frames, rows, columns) stored values of one file."""
    import pydicom  # slow to import

    with wrap_read_errors(path, "DICOM"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # most exports have values that violate the standard
        dataset = pydicom.dcmread(path, force=True)
        syntax = dataset.file_meta.setdefault("TransferSyntaxUID", _infer_transfer_syntax(dataset)).value
        is_jpeg = syntax.is_compressed and syntax != pydicom.uid.RLELossless
        stored = _decompress_with_gdcm(dataset) if is_jpeg else dataset.pixel_array
        return stored.reshape(-1, dataset.Rows, dataset.Columns)


def _infer_transfer_syntax(dataset: Any) -> str:
    """Return the transfer syntax of a file that has no file meta information."""
    from pydicom import uid

    is_implicit_vr, _ = dataset.original_encoding
    return uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian


def _decompress_with_gdcm(dataset: Any) -> np.ndarray:
    """Decode with the GDCM inside SimpleITK, which has the JPEG codecs for which pydicom needs plugins.

    ITK inverts MONOCHROME1 and applies the first frame's rescale to all frames. It is therefore given a copy that
    holds only the pixel encoding.
    """
    import pydicom
    import SimpleITK

    encoded = pydicom.Dataset({dataset[key].tag: dataset[key] for key in _PIXEL_ENCODING_KEYWORDS if key in dataset})
    encoded.PhotometricInterpretation = "MONOCHROME2"
    encoded.SOPClassUID = pydicom.uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    encoded.SOPInstanceUID = pydicom.uid.generate_uid()
    encoded.file_meta = pydicom.dataset.FileMetaDataset()
    encoded.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    with TemporaryDirectory() as directory:
        path = Path(directory, "pixels.dcm")
        encoded.save_as(path, enforce_file_format=True)
        return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path), imageIO="GDCMImageIO"))
