// The softmax's denominator. A sink is one more score of each query, with a value of zeros.

// Each query's sink, if there are any.
layout(constant_id = 60) const uint SINK_SCORES = 0;

// What weights are taken relative to. While every key is masked, any finite number will do.
float origin_of(float peak) { return peak == -INFINITY ? 0 : peak; }

// A sink far above the peak makes the total infinite, and the results rightly zero.
float with_sink(uint query, float peak, float total) {
    return SINK_SCORES == 0 ? total : total + exp(load(SINK_SCORES, query).x - origin_of(peak));
}
