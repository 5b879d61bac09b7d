"""A model whose ONNX graph refers to external data is rejected, wherever the tensor is."""

import shutil
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import dotseg
from dotseg.core.hardware import Hardware
from dotseg.inference.nuclei.detectors import load_detector
from dotseg.launch.runs.model_file import get_extracted_directory
from dotseg.launch.runs.stored_model import STARTER_PATH
from dotseg.lightning_modules.nuclei.onnx_checks import check_no_external_data


def make_tensor(is_external):
    tensor = numpy_helper.from_array(np.zeros(4, np.float32), "location")
    if is_external:
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights.bin")
    return tensor


def make_graph(nodes=(), **options):
    return helper.make_graph(nodes, "graph", [], [], **options)


def make_node(**attributes):
    return helper.make_node("Operator", [], ["output"], **attributes)


def make_sparse_tensor(values):
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.arange(4)), [8])


def make_model_with_function(nodes=(), **options):
    function = helper.make_function("test", "Function", [], [], nodes, [], **options)
    return helper.make_model(make_graph(), functions=[function])


def make_model_with_attribute(value):
    return helper.make_model(make_graph([make_node(value=value)]))


MODEL_BUILDERS = {
    "initialiser": lambda tensor: helper.make_model(make_graph(initializer=[tensor])),
    "sparse initialiser": lambda tensor: helper.make_model(make_graph(sparse_initializer=[make_sparse_tensor(tensor)])),
    "attribute": make_model_with_attribute,
    "attribute list": lambda tensor: make_model_with_attribute([tensor]),
    "sparse attribute": lambda tensor: make_model_with_attribute(make_sparse_tensor(tensor)),
    "nested graph": lambda tensor: make_model_with_attribute(
        make_graph([make_node(branches=[make_graph(initializer=[tensor])])])
    ),
    "function": lambda tensor: make_model_with_function([make_node(value=tensor)]),
    "function default": lambda tensor: make_model_with_function(
        attribute_protos=[helper.make_attribute("value", tensor)]
    ),
}


@pytest.mark.parametrize("build_model", MODEL_BUILDERS.values(), ids=MODEL_BUILDERS)
def test_only_external_tensors_are_rejected(build_model):
    check_no_external_data(build_model(make_tensor(is_external=False)).SerializeToString(), "a.onnx")
    with pytest.raises(dotseg.DotsegError, match=r"a\.onnx: its ONNX graph refers to external data"):
        check_no_external_data(build_model(make_tensor(is_external=True)).SerializeToString(), "a.onnx")


@pytest.mark.parametrize("name", ["maps.onnx", "outlines.onnx"])
def test_model_file_and_directory_with_external_data_are_rejected(tmp_path, name):
    directory = shutil.copytree(get_extracted_directory(STARTER_PATH), tmp_path / "detector")
    graph = onnx.load(directory / name)
    graph.graph.initializer.append(make_tensor(is_external=True))
    (directory / name).write_bytes(graph.SerializeToString())
    with zipfile.ZipFile(tmp_path / "model.dotseg", "w") as archive:
        archive.writestr("dotseg.json", '{"format": 1}')
        for path in directory.iterdir():
            archive.write(path, path.name)
    for path in (directory, tmp_path / "model.dotseg"):
        with pytest.raises(dotseg.DotsegError, match=f"{path.name}: its ONNX graph refers to external data"):
            dotseg.load(path)
    with pytest.raises(dotseg.DotsegError, match="external data"):  # as the validation stage of a resumed run does
        load_detector(directory, Hardware(accelerator="cpu"))
