"""Explains names that stock Caffe lacks: a slip of the pen, or a feature of a well-known fork."""

import difflib
from collections.abc import Sequence

_NAMES = {
    "Intel Caffe": """warmup_iter warmup_start_lr engine disabled_update compile_net_state
        quantization_param""",
    "NVIDIA's NVCaffe": """default_forward_type default_backward_type default_forward_math
        default_backward_math forward_type backward_type forward_math backward_math
        solver_data_type global_grad_scale global_grad_scale_adaptive rampup_interval rampup_lr
        min_lr larc larc_eta larc_policy scale_bias""",
    "the SSD fork": """eval_type ap_version show_per_class_result annotated_data_param
        resize_param distort_param expand_param emit_constraint multibox_loss_param norm_param
        permute_param prior_box_param detection_output_param detection_evaluate_param
        AnnotatedData DetectionEvaluate DetectionOutput MultiBoxLoss Normalize Permute PriorBox""",
    "the Fast R-CNN fork": "roi_pooling_param smooth_l1_loss_param ROIPooling SmoothL1Loss",
    "the HED fork": "ImageLabelmapData",
    "CaffeOnSpark": "source_class cos_data_param CoSData",
}
_FORK_OF = {name: fork for fork, names in _NAMES.items() for name in names.split()}


def suggest(name: str, known: Sequence[str]) -> str:
    """Return a sentence that offers the nearest known name, or nothing if none is near."""
    by_lower = {each.lower(): each for each in known}
    near = difflib.get_close_matches(name[:100].lower(), by_lower, n=1, cutoff=0.75)
    return f' Did you mean "{by_lower[near[0]]}"?' if near else ""


def explain_field(name: str, message: str, known: Sequence[str]) -> str:
    problem = f'stock Caffe has no field "{name}" in {message}.'
    if name in _FORK_OF:
        return f"{problem} It comes from {_FORK_OF[name]}; remove it to run without that feature."
    return problem + (suggest(name, known) or " Remove it, or check which block it belongs in.")


def explain_layer(name: str, known: Sequence[str]) -> str:
    problem = f'has type "{name}", which stock Caffe lacks.' if name else "has no type."
    if name in _FORK_OF:
        return f"{problem} It comes from {_FORK_OF[name]}; replace it, as with a Python layer."
    return problem + (suggest(name, known) or f" The types are {', '.join(known)}.")
