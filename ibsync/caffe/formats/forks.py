"""Explains names that stock Caffe lacks: a typo, or a feature of a fork.

No advice here changes what a net computes without saying so.
"""

import difflib
import re
from collections.abc import Iterator, Sequence

_NAMES = {
    "Intel Caffe": """warmup_iter warmup_start_lr engine disabled_update compile_net_state
        quantization_param""",
    "NVIDIA's NVCaffe": """default_forward_type default_backward_type default_forward_math
        default_backward_math forward_type backward_type forward_math backward_math
        solver_data_type global_grad_scale global_grad_scale_adaptive rampup_interval rampup_lr
        min_lr larc larc_eta larc_policy scale_bias scale_filler use_gpu_transform
        cudnn_convolution_algo_seeker per_parameter_reduce detectnet_groundtruth_param
        detectnet_augmentation_param DetectNetTransformation L1Loss""",
    "the SSD fork": """eval_type ap_version show_per_class_result annotated_data_param
        resize_param distort_param expand_param emit_constraint multibox_loss_param norm_param
        permute_param prior_box_param detection_output_param detection_evaluate_param
        AnnotatedData DetectionEvaluate DetectionOutput MultiBoxLoss Normalize Permute PriorBox""",
    "the Fast R-CNN fork": "roi_pooling_param smooth_l1_loss_param ROIPooling SmoothL1Loss",
    "the R-FCN fork": "psroi_pooling_param box_annotator_ohem_param PSROIPooling BoxAnnotatorOHEM",
    "the DeepLab fork": "hole interp_param ImageSegData Interp SegAccuracy",
    "the SegNet fork": "upsample_param sample_weights_test DenseImageData Upsample",
    "forks for MobileNet": "ConvolutionDepthwise DepthwiseConvolution ReLU6 relu6_param",
    "forks for ShuffleNet": "ShuffleChannel shuffle_channel_param",
    "forks for SENet": "Axpy",
    "forks such as SegNet and PSPNet": "BN bn_param",
    "the HED fork": "ImageLabelmapData",
    "the caffe-lstm fork": "Lstm lstm_param",
    "CaffeOnSpark": "source_class cos_data_param CoSData",
}
_FORK_OF = {name: fork for fork, names in _NAMES.items() for name in names.split()}

_SPEED_OR_PRECISION = """engine default_forward_type default_backward_type default_forward_math
    default_backward_math forward_type backward_type forward_math backward_math solver_data_type
    global_grad_scale global_grad_scale_adaptive use_gpu_transform cudnn_convolution_algo_seeker
    per_parameter_reduce"""
_SCALE = (
    "For the same net, put a Scale layer with bias_term: true right after the BatchNorm, unless "
    "you did so for another of its fields, and {}. Trained scales and biases are loaded into "
    "that layer."
)
# Each key is a pattern for `Message.field: value`, as advice may hold for only some of those.
_FIELD_ADVICE = {
    rf".+\.({'|'.join(_SPEED_OR_PRECISION.split())}):.*": (
        "Remove it: it only chooses the speed or the precision, and ibsync computes in float32."
    ),
    r"BatchNormParameter\.scale_bias: (false|False|f|0)": "Remove it: false is the default.",
    r"BatchNormParameter\.scale_bias: (true|True|t|1)": _SCALE.format("remove the field"),
    r"BatchNormParameter\.scale_filler:.*": _SCALE.format("make this the Scale layer's filler"),
    r"BatchNormParameter\.bias_filler:.*": _SCALE.format("make this the Scale layer's bias_filler"),
    r"ConvolutionParameter\.hole:.*": "For the same net, write dilation in its place.",
}
_DEPTHWISE = 'For the same net, use "Convolution", with {} equal to its input channels.'
_LAYER_ADVICE = {
    "DepthwiseConvolution": _DEPTHWISE.format("a group"),
    "ConvolutionDepthwise": _DEPTHWISE.format("a num_output and a group"),  # It ignores both.
    "ReLU6": 'Without a negative_slope, it equals "Clip" with clip_param { min: 0 max: 6 }. '
    "With one, write it as a Python layer.",
}


def suggest(name: str, known: Sequence[str]) -> str:
    """Return a sentence that offers the nearest of the user's own names, if one is near."""
    by_lower = {each.lower(): each for each in known}
    near = difflib.get_close_matches(name[:100].lower(), by_lower, n=1, cutoff=0.75)
    return f' Did you mean "{by_lower[near[0]]}"?' if near else ""


def suggest_spelling(name: str, known: Sequence[str]) -> str:
    """Return a sentence that offers the one of Caffe's names that this is a typo of, if any.

    A near name is not enough: ReLU6, SELU, AdamW and kernel_d each mean something of their own.
    """
    typed = _letters(name[:100])
    meant = [each for each in known if _letters(each) == typed]
    meant = meant or [each for each in known if re.fullmatch("|".join(_typos(each)), typed)]
    return f' Did you mean "{meant[0]}"?' if len(meant) == 1 else ""


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _typos(name: str) -> Iterator[str]:
    """Yield patterns for a name's plural, and for one slip within one of its words.

    Variants differ in an abbreviation or at the start of a word, as RReLU does from ReLU,
    pelu_param from prelu_param and stride_d from stride_h. So no slip is looked for there.
    """
    yield f"{re.escape(_letters(name))}s"
    for word in re.finditer(r"[A-Za-z][a-z]{3,}", name):
        for at in range(word.start() + 1, word.end()):
            before, after = (re.escape(_letters(part)) for part in (name[:at], name[at + 1 :]))
            letter, is_last, is_long = name[at], at + 1 == word.end(), len(word[0]) > 5
            yield before + letter * 2 + after
            if not is_last:
                yield before + after[0] + letter + after[1:]
            if is_last or is_long:
                yield before + after
            if len(word[0]) > (7 if is_last else 5):
                yield f"{before}[a-z]{letter}?{after}"


def explain_field(name: str, message: str, known: Sequence[str], value: str = "") -> str:
    """Return a message about an unknown field: its fork, or its likely spelling."""
    problem = f'stock Caffe has no field "{name}" in {message}.'
    lacking = "so the results would differ without it."
    is_nvcaffes_filler = (message, name) == ("BatchNormParameter", "bias_filler")
    if fork := _FORK_OF.get("scale_filler" if is_nvcaffes_filler else name):
        setting = f"{message}.{name}: {value}"
        fitting = (text for key, text in _FIELD_ADVICE.items() if re.fullmatch(key, setting))
        advice = next(fitting, f"ibsync lacks that feature, {lacking}")
        return f"{problem} It comes from {fork}. {advice}"
    return problem + (
        suggest_spelling(name, known)
        or " Check which block it belongs in. Remove it only if it is a mistake: a fork's field "
        f"has a meaning there, {lacking}"
    )


def explain_layer(name: str, known: Sequence[str]) -> str:
    """Return a message about an unknown layer type: its fork, or its likely spelling."""
    if not name:
        return f"has no type. The types are {', '.join(known)}."
    problem = f'has type "{name}", which stock Caffe lacks.'
    if name in _FORK_OF:
        advice = _LAYER_ADVICE.get(name, "Write it as a Python layer.")
        return f"{problem} It comes from {_FORK_OF[name]}. {advice}"
    return problem + (
        suggest_spelling(name, known)
        or f" If it is a fork's, write it as a Python layer. The types are {', '.join(known)}."
    )
