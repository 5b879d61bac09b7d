"""Fine-tuning with `--from MODEL`: a pretrained model's plan and weights, for new scans and possibly new classes."""

import logging
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch

from dotseg.core.errors import DotsegError
from dotseg.core.file_names import WEIGHTS_FILE
from dotseg.core.files import write_bytes
from dotseg.core.fingerprints import compute_file_digest, compute_fingerprint
from dotseg.core.hardware import Hardware
from dotseg.core.volumes.plan import Plan
from dotseg.datamodules.volumes.cases import Case
from dotseg.datamodules.volumes.dataset import ScanSet
from dotseg.datamodules.volumes.sources import list_source_files
from dotseg.inference.volumes.network import get_member_directories, read_plan
from dotseg.inference.weights import load_weights
from dotseg.launch.runs.loading import read_volume_calibration
from dotseg.lightning_modules.volumes.networks import Segmenter
from dotseg.postprocess.volumes.correction import Correction

log = logging.getLogger("dotseg")
_HEAD_PARAMETERS = ("network.head.weight", "network.head.bias")


def compute_scan_digest(case: Case) -> str:
    """Compute a digest of the content of a scan's files, which does not depend on their names."""
    return compute_fingerprint(sorted(map(compute_file_digest, list_source_files(case.scan))))


class PretrainedVolumeModel:
    """A pretrained model, read into memory at once because the run may archive its directory.

    Attributes:
        weights: One state dict per ensemble member.
        corrections: The post-processing of each of its classes.
        training_digests: Of the scans that it was trained on, or None if they are unknown.
        pretraining_cases: The cases of `scans` that it may have been trained on.

    Raises:
        DotsegError: If its network, modality or number of sequences differs from this run's.
    """

    def __init__(self, directory: Path, scans: ScanSet, network: str) -> None:
        self.plan = read_plan(directory)
        expected = _describe_network(network, scans.is_ct, scans.sequence_count)
        actual = _describe_network(self.plan.network, bool(self.plan.window_hu), self.plan.sequences)
        if actual != expected:
            raise DotsegError(f"{directory}: is {actual}, and this run needs {expected}")
        self.weights = [
            load_weights(Segmenter(self.plan), member_directory, Hardware(accelerator="cpu")).state_dict()
            for member_directory in get_member_directories(directory, self.plan)
        ]
        calibration = read_volume_calibration(directory, len(self.plan.classes))
        self.corrections = calibration.corrections
        self.training_digests = calibration.learnt
        self.pretraining_cases = [
            case
            for case in scans.cases
            if self.training_digests is None or compute_scan_digest(case) in self.training_digests
        ]
        if self.pretraining_cases:
            case_count = len(self.pretraining_cases)
            log.info("%s may have been trained on %d of these scans, so they cannot be held out", directory, case_count)

    def adapt_plan(self, scans: ScanSet) -> Plan:
        """Return the pretrained plan with the classes of `scans`."""
        return self.plan.model_copy(update={"classes": scans.classes, "names": scans.names})

    def has_classes(self, plan: Plan) -> bool:
        """Return whether it predicts every class of `plan`."""
        return None not in self._find_channels(plan)

    def adapt_corrections(self, plan: Plan) -> list[Correction]:
        """Return its post-processing for each class of `plan`. A new class has none."""
        return [Correction() if index is None else self.corrections[index] for index in self._find_channels(plan)]

    def initialise_weights(self, module: Segmenter, network_index: int) -> None:
        """Load one ensemble member into `module`. The output channels of new classes keep their random weights."""
        weights = dict(self.weights[network_index % len(self.weights)])
        has_same_head = self._find_channels(module.plan) == list(range(len(self.plan.classes)))
        for parameter_name in () if has_same_head else _HEAD_PARAMETERS:
            head = module.state_dict()[parameter_name].clone()
            for channel, pretrained_channel in enumerate(self._find_channels(module.plan)):
                if pretrained_channel is not None:
                    head[channel] = weights[parameter_name][pretrained_channel]
            weights[parameter_name] = head
        module.load_state_dict(weights)

    def write_adapted_weights(self, directory: Path, plan: Plan, network_index: int) -> None:
        """Write the weights that `initialise_weights` gives to a network of `plan`."""
        module = Segmenter(plan)
        self.initialise_weights(module, network_index)
        weights = {name: tensor.contiguous() for name, tensor in module.state_dict().items()}
        write_bytes(directory / WEIGHTS_FILE, safetensors.torch.save(weights))

    def _find_channels(self, plan: Plan) -> list[int | None]:
        """Return its output channel for each class of `plan`, or None for a new class."""
        labels = (find_matching_class(self.plan, label, plan.names.get(label, "")) for label in plan.classes)
        return [None if label is None else self.plan.classes.index(label) for label in labels]


def collect_training_digests(cases: Sequence[Case], pretrained: PretrainedVolumeModel | None) -> list[str] | None:
    """Return the digests of all scans behind the weights, or None if those of the pretrained model are unknown."""
    previous_digests = pretrained.training_digests if pretrained else []
    if previous_digests is None:
        return None
    return sorted({*previous_digests, *map(compute_scan_digest, cases)})


def _describe_network(network: str, is_ct: bool, sequence_count: int) -> str:
    modality = "CT" if is_ct else "MRI"
    return f"the {network} network, for {modality} with {sequence_count} sequence(s)"


def find_matching_class(plan: Plan, label: int, name: str) -> int | None:
    """Return the class number in `plan` that matches by case-insensitive name or, where either has none, by number."""
    for plan_label in plan.classes:
        plan_name = plan.names.get(plan_label, "")
        is_match = name.casefold() == plan_name.casefold() if name and plan_name else label == plan_label
        if is_match:
            return plan_label
    return None
