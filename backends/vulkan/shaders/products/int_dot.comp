// Products of quantized weights, four codes at a time.
#extension GL_EXT_integer_dot_product : require

#define INTEGERS
#include "products/dot.glsl"
