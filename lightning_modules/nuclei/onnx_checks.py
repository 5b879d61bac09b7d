"""Checking that an ONNX graph is self-contained, before ONNX Runtime loads it."""

from typing import Any

from dotseg.core.errors import DotsegError, wrap_read_errors

# The key under which `TensorProto.external_data` names a file. Protocol Buffers store strings verbatim.
_EXTERNAL_FILE_KEY = b"location"


def check_no_external_data(graph: bytes, source: object) -> None:
    """Reject a serialised ONNX model with an external tensor, which ONNX Runtime would read from the user's disk.

    Args:
        source: Identifies the graph in the error message.

    Raises:
        DotsegError: If any tensor, at any depth, refers to a file.
    """
    if _EXTERNAL_FILE_KEY not in graph:  # importing onnx would slow the start of every prediction
        return
    import onnx

    with wrap_read_errors(source, "an ONNX graph"):
        model = onnx.load_model_from_string(graph)
    if _contains_external_tensor(model):
        raise DotsegError(
            f"{source}: its ONNX graph refers to external data, which would be read from this computer's files; "
            "dotseg writes no such graph, so export the model again from its run directory"
        )


def _contains_external_tensor(message: Any) -> bool:
    """Search every field, which covers subgraphs, functions, sparse initialisers and attribute tensors."""
    if message.DESCRIPTOR.name == "TensorProto":
        return bool(message.external_data)
    for descriptor, value in message.ListFields():
        if descriptor.message_type is None:
            continue
        children = [value] if hasattr(value, "ListFields") else value
        if any(map(_contains_external_tensor, children)):
            return True
    return False
