/* Prints the vectors that the first model gives some texts, and the scores that the second gives them. */
#include "checks.h"

enum { TEXTS = 3, WIDTH = 32 };

static const char *const texts[TEXTS] = {"a b c", "", "c c b a b c a"};

static tensorite_encoder *load(const char *path, const tensorite_encoder_options *options) {
    tensorite_encoder_options too_long = TENSORITE_ENCODER_DEFAULTS;
    tensorite_registry *registry;
    tensorite_encoder *encoder;
    tensorite_gguf *gguf;
    OK(tensorite_registry_new(TENSORITE_REGISTRY_BUILT_IN, &registry));
    OK(tensorite_gguf_open(path, &gguf));
    too_long.length = 17;
    FAILS(tensorite_encoder_load(registry, gguf, &too_long, &encoder), INVALID, "at most 16 tokens");
    OK(tensorite_encoder_load(registry, gguf, options, &encoder));
    tensorite_gguf_free(gguf);
    tensorite_registry_free(registry);
    return encoder;
}

int main(int argc, char **argv) {
    tensorite_encoder_options options = TENSORITE_ENCODER_DEFAULTS;
    const char *const holed[2] = {"a", NULL};
    float vectors[TEXTS * WIDTH], scores[TEXTS];
    size_t width;
    CHECK(argc == 3);
    options.length = 6, options.pooling = TENSORITE_POOLING_CLS;
    tensorite_encoder *encoder = load(argv[1], &options), *reranker = load(argv[2], NULL);

    OK(tensorite_encoder_width(encoder, &width));
    CHECK(width == WIDTH);
    OK(tensorite_encoder_width(reranker, &width));
    CHECK(width == 0);
    OK(tensorite_encoder_embed(encoder, texts, TEXTS, vectors));
    OK(tensorite_encoder_rerank(reranker, "b a", texts, TEXTS, scores));
    FAILS(tensorite_encoder_embed(encoder, holed, 2, vectors), INVALID, "texts[1]");
    FAILS(tensorite_encoder_embed(reranker, texts, TEXTS, vectors), INVALID, "is a reranker");
    FAILS(tensorite_encoder_rerank(encoder, "a", texts, TEXTS, scores), INVALID, "no head");

    for (int i = 0; i < TEXTS * WIDTH; i++) printf("%.9g ", vectors[i]);
    for (int i = 0; i < TEXTS; i++) printf("%.9g ", scores[i]);
    tensorite_encoder_free(encoder);
    tensorite_encoder_free(reranker);
    return 0;
}
