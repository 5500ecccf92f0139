//! The numbers of the ggml 1.0 ops that we know, with the names by which the host's are checked against them.

macro_rules! codes {
    ($module:ident: $($name:ident = $number:literal),+) => {
        pub(crate) mod $module {
            $(pub(crate) const $name: i32 = $number;)+

            /// In rising order.
            pub(crate) const ALL: &[(i32, &str)] = &[$(($number, stringify!($name))),+];
        }
    };
}

codes!(op:
    NONE = 0, DUP = 1, ADD = 2, ADD_ID = 3, ACC = 4, SUB = 5, MUL = 6, DIV = 7, SQR = 8, SQRT = 9, LOG = 10, SIN = 11,
    COS = 12, SUM = 13, SUM_ROWS = 14, CUMSUM = 15, MEAN = 16, ARGMAX = 17, COUNT_EQUAL = 18, REPEAT = 19,
    REPEAT_BACK = 20, CONCAT = 21, SILU_BACK = 22, NORM = 23, RMS_NORM = 24, RMS_NORM_BACK = 25, GROUP_NORM = 26,
    L2_NORM = 27, MUL_MAT = 28, MUL_MAT_ID = 29, OUT_PROD = 30, SCALE = 31, SET = 32, CPY = 33, CONT = 34,
    RESHAPE = 35, VIEW = 36, PERMUTE = 37, TRANSPOSE = 38, GET_ROWS = 39, GET_ROWS_BACK = 40, SET_ROWS = 41,
    DIAG = 42, SOFT_MAX = 43, SOFT_MAX_BACK = 44, ROPE = 45, ROPE_BACK = 46, CLAMP = 47, CONV_TRANSPOSE_1D = 48,
    IM2COL = 49, IM2COL_3D = 51, COL2IM_1D = 52, CONV_2D = 53, CONV_3D = 54, CONV_2D_DW = 55, CONV_TRANSPOSE_2D = 56,
    POOL_1D = 57, POOL_2D = 58, UPSCALE = 60, PAD = 61, PAD_REFLECT_1D = 62, ROLL = 63, ARANGE = 64,
    TIMESTEP_EMBEDDING = 65, ARGSORT = 66, TOP_K = 67, LEAKY_RELU = 68, TRI = 69, FILL = 70, FLASH_ATTN_EXT = 71,
    SSM_CONV = 73, SSM_SCAN = 74, RWKV_WKV6 = 79, GATED_LINEAR_ATTN = 80, RWKV_WKV7 = 81, SOLVE_TRI = 82,
    GATED_DELTA_NET = 83, LIGHTNING_INDEXER = 84, DSV4_HC_COMB = 85, DSV4_HC_PRE = 86, DSV4_HC_POST = 87, UNARY = 89,
    CROSS_ENTROPY_LOSS = 94, CROSS_ENTROPY_LOSS_BACK = 95, GLU = 98, SIGMOID_BACK = 100
);

codes!(unary:
    ABS = 0, SGN = 1, NEG = 2, STEP = 3, TANH = 4, ELU = 5, RELU = 6, SIGMOID = 7, GELU = 8, GELU_QUICK = 9,
    SILU = 10, HARDSWISH = 11, HARDSIGMOID = 12, EXP = 13, EXPM1 = 14, SOFTPLUS = 15, GELU_ERF = 16, XIELU = 17,
    FLOOR = 18, CEIL = 19, ROUND = 20, TRUNC = 21
);

codes!(glu:
    REGLU = 0, GEGLU = 1, SWIGLU = 2, SWIGLU_OAI = 3, GEGLU_ERF = 4, GEGLU_QUICK = 5, SWIGLU_CLAMP = 6
);
