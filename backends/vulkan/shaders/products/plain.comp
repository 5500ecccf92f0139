// Products in f32, for any device and any weights.

#include "products/dot.glsl"
