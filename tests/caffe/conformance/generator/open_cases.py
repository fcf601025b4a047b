"""The open set: each case isolates one feature, or a few related ones."""

from .cases import (
    SGD,
    TESTED,
    Case,
    Layer,
    accuracy,
    classifier,
    conv,
    data_net,
    database,
    deconv,
    dense,
    hdf5,
    image_list,
    image_net,
    in_place,
    net,
    only,
    pool,
    softmax_loss,
    vector_net,
)

DATA_SEED = 1
MLP = vector_net(in_place("TanH", "tanh"))
GENTLE = 'base_lr: 0.01 momentum: 0.9 lr_policy: "fixed"'
BYTE_SCALE = "scale: 0.00390625"

CONVOLUTION = [
    Case("conv_stride_pad", image_net(conv("strided", 2, "kernel_size: 3 stride: 2 pad: 1"))),
    Case(
        "conv_rectangular",
        image_net(
            conv(
                "wide",
                2,
                "kernel_h: 2 kernel_w: 3 stride_h: 2 stride_w: 1 pad_h: 0 pad_w: 1 bias_term: false",
            )
        ),
    ),
    Case(
        "conv_groups_dilation",
        image_net(
            conv("grouped", 6, "kernel_size: 2 group: 2"),
            conv("dilated", 2, "kernel_size: 3 dilation: 2 pad: 1"),
            channels=4,
        ),
    ),
    Case(
        "conv_3d",
        net(
            hdf5("volumes"),
            conv(),
            conv("cube", 2, "kernel_size: [2, 3, 2] stride: [1, 2, 2] pad: [0, 1, 0]"),
            classifier(),
        ),
    ),
    Case(
        "deconv",
        image_net(
            conv("down", 4, "kernel_size: 3 stride: 2"),
            deconv("up", 2, "kernel_size: 4 stride: 2 pad: 1 group: 2"),
        ),
    ),
    Case(
        "inner_product_axis_transpose",
        image_net(
            dense("rows", 4, "axis: 2"), dense("transposed", 5, "transpose: true bias_term: false")
        ),
    ),
]

POOLING = [
    Case(
        "pool_max_ceil_pad",
        image_net(
            pool("rounded_up", "pool: MAX kernel_size: 3 stride: 2 pad: 1"),
            pool("last_window_dropped", "pool: MAX kernel_size: 2 stride: 5 pad: 1"),
        ),
    ),
    Case(
        "pool_ave_padded_divisor",
        image_net(pool("pool", "pool: AVE kernel_size: 3 stride: 2 pad: 1")),
    ),
    Case(
        "pool_rectangular_wide_pad",
        image_net(
            pool(
                "wide_pad",
                "pool: MAX kernel_h: 3 kernel_w: 2 stride_h: 2 stride_w: 1 pad_h: 2 pad_w: 0",
            ),
            pool("overhanging", "pool: AVE kernel_size: 2 stride: 2"),
        ),
    ),
    Case(
        "pool_global",
        image_net(
            pool("max", "pool: MAX global_pooling: true"),
            pool("ave", "pool: AVE global_pooling: true", bottom="conv"),
            Layer("Concat", "both", bottom="max ave"),
        ),
    ),
    Case(
        "pool_max_ties",
        net(
            hdf5("ties"),
            Layer("Bias", "per_pixel", "num_axes: -1"),
            pool("pool", "pool: MAX kernel_size: 3 stride: 2"),
            classifier(),
        ),
        zeroed=("per_pixel",),
    ),
    Case("spp", image_net(Layer("SPP", "spp", "pyramid_height: 3 pool: MAX")), GENTLE),
]

NORMALIZATION = [
    Case(
        "lrn_across_channels",
        image_net(Layer("LRN", "lrn", "local_size: 3 alpha: 1.5 beta: 0.6 k: 2"), channels=4),
    ),
    Case(
        "lrn_within_channel",
        image_net(
            Layer(
                "LRN", "lrn", "local_size: 3 alpha: 1.5 beta: 0.6 k: 2 norm_region: WITHIN_CHANNEL"
            )
        ),
    ),
    Case(
        "batchnorm_moving_average",
        net(
            hdf5("vectors"),
            dense("fc", 4, "bias_term: false"),
            Layer("BatchNorm", "bn", "moving_average_fraction: 0.8"),
            classifier(),
        ),
        SGD + TESTED,
        zeroed=("bn",),
    ),
    Case(
        "batchnorm_scale_in_place",
        net(
            hdf5("images"),
            conv("conv", 3, "kernel_size: 3 stride: 2 bias_term: false"),
            in_place("BatchNorm", "bn"),
            in_place("Scale", "scale", "bias_term: true"),
            in_place("ReLU", "relu"),
            classifier(),
        ),
        SGD + TESTED + " weight_decay: 0.05",
    ),
    Case(
        "batchnorm_global_stats",
        image_net(Layer("BatchNorm", "bn", "use_global_stats: true eps: 0.1")),
        GENTLE,
    ),
    Case(
        "mvn",
        net(
            hdf5("images"),
            conv("conv", 3, "kernel_size: 3 stride: 2 bias_term: false"),
            Layer("MVN", "per_channel", "eps: 0.1"),
            conv("mix", 2),
            Layer("MVN", "mean_only", "normalize_variance: false across_channels: true"),
            classifier(),
        ),
    ),
    Case(
        "scale_bias_axes",
        image_net(
            Layer("Scale", "plane", "axis: 2 num_axes: 2 bias_term: true"),
            Layer("Bias", "column", "axis: -1"),
            Layer("Scale", "scalar", "num_axes: 0"),
            channels=2,
        ),
        GENTLE,
    ),
    Case(
        "scale_bias_two_bottoms",
        image_net(
            dense("gain", 3, bottom="data"),
            Layer("Scale", "scaled", "axis: 0", "conv gain"),
            dense("shift", 3, bottom="data"),
            Layer("Bias", "shifted", "axis: 0", "scaled shift"),
            pool("pool", "pool: AVE kernel_size: 3 stride: 3"),
        ),
    ),
]

ELEMENTWISE = [
    Case(
        "activations_in_place",
        vector_net(
            in_place("ReLU", "leaky", "negative_slope: 0.2"),
            dense("fc2"),
            in_place("Sigmoid", "sigmoid"),
            dense("fc3"),
            in_place("TanH", "tanh"),
        ),
        'base_lr: 0.2 momentum: 0.9 lr_policy: "fixed"',
    ),
    Case(
        "prelu",
        image_net(
            in_place("PReLU", "per_channel"),
            conv("mix", 2, "kernel_size: 3 stride: 2"),
            Layer("PReLU", "shared", "channel_shared: true"),
        ),
    ),
    Case(
        "elu_bnll_absval",
        vector_net(
            Layer("ELU", "elu", "alpha: 0.6"),
            dense("fc2"),
            Layer("BNLL", "bnll"),
            dense("fc3"),
            Layer("AbsVal", "abs"),
        ),
    ),
    Case(
        "power_exp_log",
        vector_net(
            Layer("Exp", "exp", "base: 2 scale: 0.5 shift: 0.3"),
            Layer("Power", "power", "power: 1.5 scale: 0.7 shift: 0.2"),
            Layer("Log", "log", "base: 10 scale: 2 shift: 0.5"),
        ),
    ),
    Case(
        "eltwise_coeff_prod",
        vector_net(
            dense("b", bottom="data"),
            dense("c", bottom="data"),
            Layer("Eltwise", "sum", "coeff: [0.5, -1.5, 1]", "fc b c"),
            Layer("Eltwise", "product", "operation: PROD", "sum b"),
        ),
        GENTLE,
    ),
    Case(
        "eltwise_max_ties",
        net(
            hdf5("ties", "data other label"),
            Layer("Bias", "a", "num_axes: -1", "data"),
            Layer("Bias", "b", "num_axes: -1", "other"),
            Layer("Eltwise", "max", "operation: MAX", "a b"),
            classifier(),
        ),
        GENTLE,
        zeroed=("a", "b"),
    ),
]

RESHAPING = [
    Case(
        "crop",
        image_net(
            conv("reference", 2, "kernel_size: 3", bottom="data"),
            Layer("Crop", "crop", "axis: 1 offset: [1, 2, 0]", "conv reference"),
            Layer("Eltwise", "sum", bottom="crop reference"),
        ),
    ),
    Case(
        "slice_concat",
        image_net(
            Layer("Slice", "slice", "axis: 2 slice_point: [2, 3]", top="upper middle lower"),
            Layer("Silence", "silence", bottom="middle", top=""),
            Layer("Concat", "concat", "axis: 2", "lower upper"),
            channels=2,
        ),
    ),
    # Flatten comes first: directly after a Reshape, Caffe loses the gradient.
    Case(
        "reshape_flatten_tile",
        image_net(
            Layer("Flatten", "flatten", "axis: 1 end_axis: 2"),
            dense("columns", 3, "axis: 2"),
            Layer("Reshape", "reshape", "shape { dim: [0, 7, -1] }"),
            dense("rows", 2, "axis: 2"),
            Layer("Tile", "tile", "axis: 1 tiles: 2"),
            channels=2,
        ),
    ),
    Case(
        "reduction",
        image_net(
            [
                Layer(
                    "Reduction",
                    operation.lower(),
                    f"operation: {operation} axis: 2 coeff: {coeff}",
                    "conv",
                )
                for operation, coeff in [
                    ("SUM", 0.1),
                    ("ASUM", 0.03),
                    ("SUMSQ", -0.02),
                    ("MEAN", 3),
                ]
            ],
            Layer("Concat", "all", bottom="sum asum sumsq mean"),
        ),
    ),
    Case(
        "im2col_parameter_split",
        image_net(
            Layer("Im2col", "columns", "kernel_size: 2 stride: 3"),
            Layer("Split", "split", top="left right"),
            Layer("Parameter", "offset", "shape { dim: 8 }", ""),
            Layer("Bias", "shifted", bottom="left offset"),
            Layer("Eltwise", "product", "operation: PROD", "shifted right"),
            channels=2,
        ),
        GENTLE,
    ),
    Case(
        "filter_batch_reindex",
        net(
            hdf5("vectors", "data label keep index"),
            dense(),
            Layer("BatchReindex", "reindexed", bottom="fc index"),
            Layer("Filter", "kept_label", bottom="label keep"),
            Layer("Filter", "kept", bottom="reindexed keep"),
            dense("score", 3),
            softmax_loss(bottom="score kept_label"),
        ),
    ),
]

STEP_CLASSIFIER = [dense("score", 3, "axis: 2"), softmax_loss(extra="softmax_param { axis: 2 }")]
SEQUENCE_SOLVER = 'base_lr: 0.3 momentum: 0.9 lr_policy: "fixed"'
SEQUENCES = [
    Case(
        "embed",
        net(
            hdf5("sequences", "tokens label"),
            Layer("Embed", "embed", "input_dim: 6 num_output: 4"),
            STEP_CLASSIFIER,
        ),
    ),
    Case(
        "lstm",
        net(
            hdf5("sequences", "data cont label"),
            dense("fc", 3, "axis: 2"),
            Layer("LSTM", "lstm", "num_output: 4", "fc cont"),
            STEP_CLASSIFIER,
        ),
        SEQUENCE_SOLVER,
    ),
    Case(
        "lstm_static_input_expose_hidden",
        net(
            hdf5("vectors", "other", batch=2, name="context"),
            dense("static", 2),
            Layer(
                "DummyData",
                "state",
                "shape { dim: [1, 2, 3] } shape { dim: [1, 2, 3] }"
                ' data_filler { type: "constant" value: 0.4 }',
                "",
                "h0 c0",
            ),
            hdf5("sequences", "data cont label"),
            Layer(
                "LSTM",
                "lstm",
                "num_output: 3 expose_hidden: true",
                "data cont static h0 c0",
                "lstm last_h last_c",
            ),
            STEP_CLASSIFIER,
            Layer("Silence", "silence", bottom="last_h last_c", top=""),
        ),
        SEQUENCE_SOLVER,
    ),
    Case(
        "rnn",
        net(
            hdf5("sequences", "data cont label"),
            dense("fc", 3, "axis: 2"),
            Layer("RNN", "rnn", "num_output: 4", "fc cont"),
            STEP_CLASSIFIER,
        ),
        SEQUENCE_SOLVER,
    ),
]

# Where a case has several losses, each has its own learnable layer, named after it.
LOSSES = [
    Case(
        "loss_softmax_normalization",
        net(
            hdf5("images", "data mask"),
            [
                [
                    conv(name, bottom="data"),
                    softmax_loss(
                        f"{name}_loss",
                        f"ignore_label: 255 {mode}",
                        "^ mask",
                        extra=f"loss_weight: {weight}",
                    ),
                ]
                for name, mode, weight in [
                    ("default", "", 1),
                    ("full", "normalization: FULL", 1),
                    ("valid", "normalization: VALID", 1),
                    ("batch", "normalization: BATCH_SIZE", 0.05),
                    ("none", "normalization: NONE", 0.01),
                    ("legacy", "normalize: false", 0.05),
                ]
            ],
        ),
    ),
    Case(
        "loss_sigmoid_cross_entropy",
        net(
            hdf5("vectors", "data soft flags"),
            [
                [
                    dense(name, 3, bottom="data"),
                    Layer("SigmoidCrossEntropyLoss", f"{name}_loss", settings, f"^ {target}"),
                ]
                for name, settings, target in [
                    ("default", "", "soft"),
                    ("full", "ignore_label: -1 normalization: FULL", "flags"),
                    ("valid", "ignore_label: -1 normalization: VALID", "flags"),
                    ("none", "ignore_label: -1 normalization: NONE", "flags"),
                ]
            ],
        ),
    ),
    Case(
        "loss_euclidean",
        net(
            hdf5("vectors", "data other"),
            dense("a", 3),
            dense("b", 3, bottom="other"),
            Layer("EuclideanLoss", "loss", bottom="a b"),
        ),
    ),
    Case(
        "loss_hinge",
        net(
            hdf5("vectors"),
            [
                [
                    dense(norm.lower(), 3, bottom="data"),
                    Layer("HingeLoss", f"{norm.lower()}_loss", f"norm: {norm}", "^ label"),
                ]
                for norm in ("L1", "L2")
            ],
        ),
    ),
    Case(
        "loss_infogain_multinomial",
        net(
            hdf5("vectors"),
            dense("infogain", 3),
            Layer(
                "InfogainLoss",
                "infogain_loss",
                'source: "../_data/infogain.binaryproto"',
                "^ label",
            ),
            dense("multinomial", 3, bottom="data"),
            Layer("Softmax", "prob"),
            Layer("MultinomialLogisticLoss", "multinomial_loss", bottom="^ label"),
        ),
    ),
    Case(
        "loss_contrastive",
        net(
            hdf5("vectors", "data other similar"),
            [
                [
                    dense(f"{name}_a", 2, bottom="data"),
                    dense(f"{name}_b", 2, bottom="other"),
                    Layer(
                        "ContrastiveLoss", f"{name}_loss", settings, f"{name}_a {name}_b similar"
                    ),
                ]
                for name, settings in [
                    ("current", "margin: 2"),
                    ("legacy", "margin: 3 legacy_version: true"),
                ]
            ],
        ),
    ),
    Case(
        "accuracy_top_k_ignore_label",
        net(
            hdf5("images", "data mask"),
            conv("score"),
            softmax_loss("loss", "ignore_label: 255", "score mask"),
            accuracy("top1", "ignore_label: 255", "score mask", top="top1 per_class"),
            accuracy("top2", "ignore_label: 255 top_k: 2", "score mask"),
        ),
        SGD + TESTED,
    ),
]

V1_NET = """\
name: "v1"  # The syntax of 2014.
layers { name: "input" type: HDF5_DATA top: "data" top: "label"
  hdf5_data_param { source: "../_data/images.txt" batch_size: 4 } }
layers { name: "conv" type: CONVOLUTION bottom: "data" top: "conv"
  blobs_lr: 1 blobs_lr: 2 weight_decay: 1 weight_decay: 0
  convolution_param { num_output: 3 kernel_size: 3 } }
layers { name: "relu" type: RELU bottom: "conv" top: "conv" }
layers { name: "pool" type: POOLING bottom: "conv" top: "pool"
  pooling_param { pool: MAX kernel_size: 2 stride: 2 } }
layers { name: "score" type: INNER_PRODUCT bottom: "pool" top: "score"
  inner_product_param { num_output: 3 } }
layers { name: "accuracy" type: ACCURACY bottom: "score" bottom: "label" top: "accuracy"
  include: { phase: TEST } }
layers { name: "loss" type: SOFTMAX_LOSS bottom: "score" bottom: "label" top: "loss" }
"""
SHARED = 'param { name: "w" lr_mult: 0.5 } param { name: "b" }'


def scaled_if(name, factor, rule):
    """A layer whose presence, decided by `rule`, shows in everything after it."""
    return [
        Layer("Power", name, f"scale: {factor}", "fc", f"{name}_out", rule),
        softmax_loss(f"{name}_loss", extra=rule),
    ]


NET_STRUCTURE = [
    Case(
        "net_shared_params",
        vector_net(
            dense("first", extra=SHARED), in_place("TanH", "tanh"), dense("second", extra=SHARED)
        ),
        SGD + " weight_decay: 0.1",
    ),
    Case(
        "net_lr_and_decay_mult",
        vector_net(
            dense("frozen", extra="param { lr_mult: 0 } param { lr_mult: 0 }"),
            dense(
                "mixed",
                extra="param { lr_mult: 0.5 decay_mult: 3 } param { lr_mult: 2 decay_mult: 0 }",
            ),
        ),
        SGD + " weight_decay: 0.2",
    ),
    Case(
        "net_loss_weight",
        net(
            hdf5("vectors"),
            dense(),
            Layer("TanH", "tanh", extra="loss_weight: 0.1"),
            dense("score", 3),
            softmax_loss(extra="loss_weight: 2"),
            dense("unweighted", 3, bottom="fc"),
            softmax_loss("monitor", extra="loss_weight: 0"),
        ),
        SGD + TESTED,
    ),
    Case(
        "net_propagate_down",
        vector_net(
            dense("blocked", bottom="data"),
            Layer(
                "Eltwise",
                "sum",
                bottom="fc blocked",
                extra="propagate_down: true propagate_down: false",
            ),
        ),
        SGD + " weight_decay: 0.1",
    ),
    # `caffe train` overwrites train_state's level with --level, which defaults to 0.
    Case(
        "net_phase_stage_level",
        net(
            hdf5("vectors", batch=4, extra=only("TRAIN")),
            hdf5("vectors", batch=3, extra=only("TEST")),
            dense("fc", 3),
            in_place("Dropout", "dropout", extra=only("TEST")),
            scaled_if("staged", 0.5, 'include { stage: "a" }'),
            scaled_if("unstaged", 0.7, 'include { not_stage: "a" }'),
            scaled_if("both_stages", 0.9, 'include { stage: "a" stage: "b" }'),
            scaled_if("either_stage", 0.8, 'include { stage: "c" } include { stage: "b" }'),
            scaled_if("high", 1.1, "include { min_level: 1 }"),
            scaled_if("low", 1.3, "include { max_level: 0 }"),
            scaled_if("excluded", 1.5, "exclude { phase: TEST }"),
        ),
        SGD + TESTED + ' train_state { stage: "a" level: 2 } test_state { stage: "b" level: 1 }',
    ),
    Case(
        "net_v1_layers",
        V1_NET,
        SGD + TESTED + " weight_decay: 0.1 solver_type: NESTEROV",
        v1_weights=True,
    ),
    Case("net_inline_net_param", None, f"{SGD}{TESTED}\nnet_param {{\n{MLP}}}"),
    Case(
        "net_several_test_nets",
        None,
        SGD + ' train_net: "net.prototxt" test_net: "test_a.prototxt" test_net: "test_b.prototxt"'
        " test_iter: 1 test_iter: 3 test_interval: 2 test_initialization: false",
        files={
            "net.prototxt": net(hdf5("vectors"), dense(), classifier()),
            "test_a.prototxt": net(
                hdf5("vectors", batch=5), dense(), dense("score", 3), softmax_loss("loss_a")
            ),
            "test_b.prototxt": net(
                hdf5("parts", batch=2),
                dense(),
                dense("score", 3),
                softmax_loss("loss_b"),
                accuracy("accuracy_b"),
            ),
        },
    ),
]

HALVING = 'lr_policy: "step" stepsize: 2 gamma: 0.5 weight_decay: 0.05'
SOLVERS = [
    Case(name, MLP, solver, iterations=6)
    for name, solver in {
        "solver_sgd_l2": SGD + " weight_decay: 0.1",
        "solver_sgd_l1": SGD + ' weight_decay: 0.05 regularization_type: "L1"',
        "solver_nesterov": f'type: "Nesterov" base_lr: 0.1 momentum: 0.8 {HALVING}',
        "solver_adagrad": f'type: "AdaGrad" base_lr: 0.1 delta: 0.01 {HALVING}',
        "solver_rmsprop": f'type: "RMSProp" base_lr: 0.03 rms_decay: 0.9 delta: 0.01 {HALVING}',
        "solver_adadelta": f'type: "AdaDelta" base_lr: 0.8 momentum: 0.9 delta: 0.001 {HALVING}',
        "solver_adam": 'type: "Adam" base_lr: 0.05 momentum: 0.8 momentum2: 0.95 delta: 0.01 '
        + HALVING,
        "solver_clip_gradients": SGD + " clip_gradients: 0.8 weight_decay: 0.1",
        "solver_iter_size": SGD + " iter_size: 3 weight_decay: 0.1 clip_gradients: 1.2",
        "solver_average_loss": SGD + " average_loss: 4",
    }.items()
]

LR_POLICIES = [  # "fixed" is what most other cases use.
    Case(
        f"lr_{policy}",
        MLP,
        f'base_lr: 0.1 momentum: 0.9 lr_policy: "{policy}" {settings}',
        iterations=6,
    )
    for policy, settings in {
        "step": "stepsize: 2 gamma: 0.3",
        "exp": "gamma: 0.7",
        "inv": "gamma: 0.5 power: 0.75",
        "multistep": "stepvalue: 1 stepvalue: 4 gamma: 0.4",
        "poly": "power: 2",
        "sigmoid": "stepsize: 3 gamma: -0.8",
    }.items()
]

# Every run reads past the end of its data, and no batch size divides the data's length.
DATA = [
    Case(
        "data_lmdb_mnist",
        data_net(database("mnist_lmdb", BYTE_SCALE, batch=4), kernel="kernel_size: 7 stride: 7"),
    ),
    Case(
        "data_lmdb_png_mean_file",
        data_net(database("png_lmdb", 'mean_file: "../_data/small_mean.binaryproto" scale: 0.01')),
    ),
    Case(
        "data_lmdb_center_crop",
        data_net(
            database("small_lmdb", "mean_value: [100, 120, 140] scale: 0.01", extra=only("TRAIN")),
            database(
                "large_lmdb",
                'crop_size: 6 mean_file: "../_data/large_mean.binaryproto" scale: 0.01',
                batch=2,
                extra=only("TEST"),
            ),
        ),
        SGD + TESTED,
    ),
    Case(
        "data_lmdb_large_records",
        data_net(
            database("huge_lmdb", "mean_value: 128 scale: 0.01", batch=2),
            kernel="kernel_size: 4 stride: 8",
        ),
    ),
    Case("data_leveldb", data_net(database("small_leveldb", "mean_value: 128 scale: 0.01"))),
    Case("data_leveldb_float_table", data_net(database("float_leveldb", "scale: 0.8"))),
    Case("data_hdf5_several_files", net(hdf5("parts"), dense(), classifier())),
    Case(
        "data_image_list", data_net(image_list("small", "mean_value: [90, 128, 160] scale: 0.01"))
    ),
    Case(
        "data_dummy_constant",
        net(
            Layer(
                "DummyData",
                "input",
                'shape { dim: [2, 2, 3, 3] } shape { dim: 2 } data_filler { type: "constant"'
                ' value: 0.7 } data_filler { type: "constant" value: 2 }',
                "",
                "data label",
            ),
            conv("conv", 2, "kernel_size: 2 pad: 1"),
            classifier(),
        ),
        GENTLE,
    ),
]

RESUME = [
    Case(
        "resume_sgd_multistep",
        MLP,
        'base_lr: 0.1 momentum: 0.9 lr_policy: "multistep" stepvalue: 1 stepvalue: 2'
        " stepvalue: 5 gamma: 0.6",
        iterations=7,
        resume_at=3,
    ),
    Case(
        "resume_adam",
        MLP,
        'type: "Adam" base_lr: 0.05 momentum: 0.9 lr_policy: "fixed"' + TESTED,
        iterations=6,
        resume_at=3,
    ),
    Case(
        "resume_hdf5_nesterov",
        MLP,
        'type: "Nesterov" base_lr: 0.1 momentum: 0.9 lr_policy: "poly" power: 1',
        iterations=6,
        resume_at=2,
        resume_format="HDF5",
    ),
]

CASES = (
    CONVOLUTION
    + POOLING
    + NORMALIZATION
    + ELEMENTWISE
    + RESHAPING
    + SEQUENCES
    + LOSSES
    + NET_STRUCTURE
    + SOLVERS
    + LR_POLICIES
    + DATA
    + RESUME
)
