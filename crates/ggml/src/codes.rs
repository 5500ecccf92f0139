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
    NONE = 0, DUP = 1, ADD = 2, ACC = 4, SUB = 5, MUL = 6, DIV = 7, SQR = 8, SQRT = 9, LOG = 10, SUM = 13,
    SUM_ROWS = 14, MEAN = 16, REPEAT = 19, CONCAT = 21, NORM = 23, RMS_NORM = 24, L2_NORM = 27, MUL_MAT = 28,
    MUL_MAT_ID = 29, SCALE = 31, SET = 32, CPY = 33, CONT = 34, RESHAPE = 35, VIEW = 36, PERMUTE = 37,
    TRANSPOSE = 38, GET_ROWS = 39, SET_ROWS = 41, SOFT_MAX = 43, ROPE = 45, CLAMP = 47, ARGSORT = 66, TOP_K = 67,
    FILL = 70, FLASH_ATTN_EXT = 71, UNARY = 89, GLU = 98
);

codes!(unary: ABS = 0, NEG = 2, TANH = 4, RELU = 6, SIGMOID = 7, GELU = 8, SILU = 10, EXP = 13);

codes!(glu: REGLU = 0, GEGLU = 1, SWIGLU = 2);
