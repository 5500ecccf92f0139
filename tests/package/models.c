/* Runs the two models of conftest.py, and prints the logits of the first for the tokens 1, 4, 7... */

#include "checks.h"

enum { START = 256, TURN = 257, END = 258 };

static tensorite_registry *registry;

/* The adapter of test_c_api.py changes the logits of a model of its own, and outlives the one that it came from. */
static void adapter(const char *model_path, const char *adapter_path) {
    tensorite_model *models[2];
    tensorite_gguf *gguf, *changes;
    float first[2];
    OK(tensorite_gguf_open(model_path, &gguf));
    OK(tensorite_gguf_open(adapter_path, &changes));
    OK(tensorite_model_load(registry, gguf, NULL, NULL, &models[0]));
    FAILS(tensorite_model_with_adapter(models[0], gguf, &models[1]), INVALID, "no adapter");
    OK(tensorite_model_with_adapter(models[0], changes, &models[1]));
    tensorite_gguf_free(gguf);
    tensorite_gguf_free(changes);
    for (int i = 0; i < 2; i++) {
        tensorite_context *context;
        const uint32_t token = 1;
        const float *values;
        size_t count;
        OK(tensorite_context_new(models[i], NULL, &context));
        OK(tensorite_context_feed(context, &token, 1, TENSORITE_LOGITS_LAST, &values, &count));
        first[i] = values[0];
        tensorite_context_free(context);
        tensorite_model_free(models[i]);
    }
    CHECK(first[0] != first[1]);
}

static void logits(const char *path) {
    tensorite_context_options options = TENSORITE_CONTEXT_DEFAULTS, wrong = options;
    tensorite_model_options placement = TENSORITE_MODEL_DEFAULTS;
    tensorite_tokenizer *tokenizer;
    tensorite_context *context;
    tensorite_device *device;
    tensorite_model *model;
    tensorite_gguf *gguf;
    uint32_t tokens[40];
    const uint32_t *held;
    const float *values;
    size_t count, size[4];
    float last;
    for (uint32_t i = 0; i < 40; i++) tokens[i] = 1 + 3 * i;

    OK(tensorite_gguf_open(path, &gguf));
    FAILS(tensorite_tokenizer_new(gguf, &tokenizer), UNSUPPORTED, "no vocabulary");
    OK(tensorite_registry_find_device(registry, "reference", &device));
    placement.device_count = 1;
    NULL_IS_NAMED(tensorite_model_load(registry, gguf, &placement, NULL, &model), "devices");
    placement.devices = &device, placement.shares = (double[]){1, 2}, placement.share_count = 2;
    FAILS(tensorite_model_load(registry, gguf, &placement, NULL, &model), INVALID, "one share for each device");
    placement.share_count = 1, options.length = 44;
    OK(tensorite_model_load(registry, gguf, &placement, &options, &model));
    tensorite_gguf_free(gguf);
    tensorite_device_free(device);
    for (int which = 0; which < 4; which++) {
        OK(tensorite_model_size(model, which, &size[which]));
    }
    CHECK(size[TENSORITE_MODEL_VOCABULARY] == 128 && size[TENSORITE_MODEL_TRAINED_CONTEXT] == 64);
    CHECK(size[TENSORITE_MODEL_LAYERS] == 1 && size[TENSORITE_MODEL_WIDTH] == 128);
    FAILS(tensorite_model_size(model, -1, size), INVALID, "-1");

    FAILS(tensorite_context_new(model, &(tensorite_context_options){0}, &context), INVALID, "size as 0");
    wrong.cache = TENSORITE_Q6_K;
    FAILS(tensorite_context_new(model, &wrong, &context), INVALID, "not q6_k");
    OK(tensorite_context_new(model, &options, &context));
    tensorite_model_free(model);

    OK(tensorite_context_feed(context, tokens, 40, TENSORITE_LOGITS_ALL, &values, &count));
    for (size_t i = 0; i < count; i++) printf("%.9g\n", values[i]);
    last = values[count - 1];
    FAILS(tensorite_context_feed(context, tokens, 5, TENSORITE_LOGITS_LAST, &values, &count), INVALID, "do not fit");
    FAILS(tensorite_context_feed(context, (uint32_t[]){128}, 1, 0, NULL, NULL), INVALID, "no token 128");
    FAILS(tensorite_context_feed(context, tokens, SIZE_MAX, 0, NULL, NULL), INVALID, "`tokens` cannot have");
    FAILS(tensorite_context_feed(context, tokens, 1, 3, &values, &count), INVALID, "logits 3");

    /* A context can be fed its own tokens, even when that makes them move. */
    OK(tensorite_context_tokens(context, &held, &count));
    CHECK(count == 40 && memcmp(held, tokens, sizeof tokens) == 0);
    OK(tensorite_context_feed(context, held, 4, TENSORITE_LOGITS_NONE, NULL, NULL));
    OK(tensorite_context_tokens(context, &held, &count));
    CHECK(count == 44 && held[43] == tokens[3]);
    OK(tensorite_context_truncate(context, 39));
    OK(tensorite_context_feed(context, &tokens[39], 1, TENSORITE_LOGITS_LAST, &values, &count));
    CHECK(count == 128 && values[127] == last);

    OK(tensorite_context_truncate(context, 39));
    OK(tensorite_context_grow(context, 64));
    OK(tensorite_context_feed(context, &tokens[39], 1, TENSORITE_LOGITS_LAST, &values, &count));
    CHECK(values[127] == last);
    OK(tensorite_context_feed(context, tokens, 24, TENSORITE_LOGITS_NONE, NULL, NULL));
    tensorite_context_free(context);
}

/* Frees the tokens. */
static bool are(uint32_t *tokens, size_t count, const uint32_t *expected, size_t expected_count) {
    bool same = count == expected_count && memcmp(tokens, expected, count * sizeof *tokens) == 0;
    tensorite_free(tokens);
    return same;
}

#define ARE(...) CHECK(are(tokens, count, (uint32_t[]){__VA_ARGS__}, COUNT(((uint32_t[]){__VA_ARGS__}))))

static void text(const char *path) {
    tensorite_message messages[] = {{"system", "a"}, {"user", "<s>"}}, empty = {"user", NULL};
    tensorite_tokenizer *tokenizer;
    tensorite_decoder *decoder;
    tensorite_gguf *gguf;
    uint32_t *tokens;
    size_t count, length;
    const char *piece;
    char *whole;
    bool ends;
    OK(tensorite_gguf_open(path, &gguf));
    OK(tensorite_tokenizer_new(gguf, &tokenizer));
    tensorite_gguf_free(gguf);
    OK(tensorite_tokenizer_size(tokenizer, &count));
    OK(tensorite_tokenizer_ends_turn(tokenizer, END, &ends));
    CHECK(count == 259 && ends);

    OK(tensorite_tokenizer_encode(tokenizer, TENSORITE_TEXT_PLAIN, "<s>\0é", 6, &tokens, &count));
    OK(tensorite_tokenizer_decode(tokenizer, tokens, count, &whole, &length));
    CHECK(length == 6 && memcmp(whole, "<s>\0é", 7) == 0);
    tensorite_free(whole);
    ARE('<', 's', '>', 0, 0xC3, 0xA9);
    OK(tensorite_tokenizer_encode(tokenizer, TENSORITE_TEXT_PROMPT, "a<|im_end|>", 11, &tokens, &count));
    ARE(START, 'a', END);
    OK(tensorite_tokenizer_encode(tokenizer, TENSORITE_TEXT_PLAIN, NULL, 0, &tokens, &count));
    CHECK(count == 0);
    tensorite_free(tokens);
    FAILS(tensorite_tokenizer_encode(tokenizer, 0, "ab\xff", 3, &tokens, &count), INVALID, "UTF-8 at byte 2");

    OK(tensorite_tokenizer_encode_chat(tokenizer, NULL, messages, 2, &tokens, &count));
    ARE(START, TURN, 's', 'a', END, TURN, 'u', '<', 's', '>', END, TURN, '\n');
    OK(tensorite_tokenizer_encode_chat(tokenizer, "{{ messages | length }}", messages, 2, &tokens, &count));
    ARE(START, '2');
    FAILS(tensorite_tokenizer_encode_chat(tokenizer, "{{", messages, 2, &tokens, &count), INVALID, "chat template");
    NULL_IS_NAMED(tensorite_tokenizer_encode_chat(tokenizer, NULL, &empty, 1, &tokens, &count), "content");

    OK(tensorite_decoder_new(tokenizer, &decoder));
    tensorite_tokenizer_free(tokenizer);
    OK(tensorite_decoder_push(decoder, 0xC3, &piece, &length));
    CHECK(length == 0 && !*piece);
    OK(tensorite_decoder_push(decoder, 0xA9, &piece, &length));
    CHECK(length == 2 && strcmp(piece, "é") == 0);
    OK(tensorite_decoder_push(decoder, 0xC3, &piece, &length));
    OK(tensorite_decoder_finish(decoder, &piece, &length));
    CHECK(strcmp(piece, "\xef\xbf\xbd") == 0);
    OK(tensorite_decoder_push(decoder, UINT32_MAX, &piece, &length));
    CHECK(length == 0);
    tensorite_decoder_free(decoder);
}

/* The tokens that 200 draws give, as a bit each. `order` depends on their order. */
static unsigned draw(tensorite_sampler_options options, uint32_t *order) {
    const float logits[] = {1, 0.5f, 0, -9};
    const uint32_t history[] = {0, 3};
    tensorite_sampler *sampler;
    unsigned seen = 0;
    uint32_t token;
    OK(tensorite_sampler_new(&options, &sampler));
    for (int i = 0; i < 200; i++) {
        OK(tensorite_sampler_sample(sampler, logits, 4, history, 2, &token));
        seen |= 1u << token, *order = *order * 31 + token;
    }
    FAILS(tensorite_sampler_sample(sampler, NULL, 0, NULL, 0, &token), INVALID, "no token can be chosen");
    tensorite_sampler_free(sampler);
    return seen;
}

#define DRAWS(change, tokens) (options = seeded, change, CHECK(draw(options, &order[4]) == (tokens)))

static void sampling_as_a_model_asks(void) {
    tensorite_gguf_entry entry = {"general.sampling.top_k", TENSORITE_GGUF_U32, 0, 1, &(uint32_t){1}};
    const float logits[] = {1, 1.01f, 1};
    tensorite_sampler *sampler;
    tensorite_writer *writer;
    tensorite_gguf *gguf;
    uint32_t token;
    CHECK(!tensorite_writer_new("greedy.gguf", &entry, 1, NULL, 0, &writer) && !tensorite_writer_finish(writer));
    tensorite_writer_free(writer);
    OK(tensorite_gguf_open("greedy.gguf", &gguf));
    OK(tensorite_sampler_from_gguf(gguf, 7, &sampler));
    for (int i = 0; i < 50; i++) CHECK(!tensorite_sampler_sample(sampler, logits, 3, NULL, 0, &token) && token == 1);
    tensorite_sampler_free(sampler);
    tensorite_gguf_free(gguf);
}

static void sampling(void) {
    tensorite_sampler_options options = TENSORITE_SAMPLER_DEFAULTS, seeded = options;
    tensorite_sampler *sampler;
    uint32_t order[5] = {0};
    seeded.seed = 7;
    for (int i = 0; i < 4; i++) CHECK(draw(i < 2 ? seeded : options, &order[i]) == 7);
    CHECK(order[0] == order[1] && order[2] != order[3]);
    DRAWS(options.top_k = 2, 3);
    DRAWS(options.top_p = 0.6f, 3);
    DRAWS(options.min_p = 0.7f, 1);
    seeded.temperature = 0, seeded.repeat_penalty = 4;
    DRAWS(options.repeat_window = 1, 1);
    DRAWS(options.repeat_window = 2, 2);
    options.top_p = 2;
    FAILS(tensorite_sampler_new(&options, &sampler), INVALID, "top-p");
}

static void text_alone(void) {
    const char *json = "{\"model\": {\"vocab\": {\"a\": 0, \"b\": 1, \"ab\": 2}, \"merges\": [\"a b\"]}}";
    tensorite_message message = {"user", "a"};
    tensorite_tokenizer *tokenizer;
    uint32_t *tokens;
    size_t count;
    FAILS(tensorite_tokenizer_from_json(json, 9, &tokenizer), MALFORMED, "not valid JSON");
    OK(tensorite_tokenizer_from_json(json, strlen(json), &tokenizer));
    OK(tensorite_tokenizer_encode(tokenizer, TENSORITE_TEXT_PLAIN, "bab", 3, &tokens, &count));
    ARE(1, 2);
    FAILS(tensorite_tokenizer_encode_chat(tokenizer, NULL, &message, 1, &tokens, &count), UNSUPPORTED, "no chat template");
    tensorite_tokenizer_free(tokenizer);
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    OK(tensorite_registry_new(TENSORITE_REGISTRY_BUILT_IN, &registry));
    logits(argv[1]);
    text(argv[2]);
    text_alone();
    adapter(argv[1], argv[3]);
    sampling();
    sampling_as_a_model_asks();
    tensorite_registry_free(registry);
    return 0;
}
