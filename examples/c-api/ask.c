/* Asks a language model one question, and streams its reply.
 *
 *     cc ask.c -o ask $(pkg-config --cflags --libs tensorite)
 *     ./ask model.gguf "What is the capital of France?"
 */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tensorite.h>

static void check(tensorite_status status) {
    if (status != TENSORITE_SUCCESS) {
        fprintf(stderr, "error: %s\n", tensorite_last_error());
        exit(1);
    }
}

/* A model with no chat template continues the text. */
static void encode(const tensorite_tokenizer *tokenizer, const char *text, uint32_t **tokens, size_t *count) {
    tensorite_message message = {"user", text};
    tensorite_status status = tensorite_tokenizer_encode_chat(tokenizer, NULL, &message, 1, tokens, count);
    if (status == TENSORITE_ERROR_UNSUPPORTED)
        status = tensorite_tokenizer_encode(tokenizer, TENSORITE_TEXT_PROMPT, text, strlen(text), tokens, count);
    check(status);
}

int main(int argc, char **argv) {
    tensorite_context_options options = TENSORITE_CONTEXT_DEFAULTS;
    tensorite_registry *registry;
    tensorite_gguf *gguf;
    tensorite_tokenizer *tokenizer;
    tensorite_model *model;
    tensorite_context *context;
    tensorite_sampler *sampler;
    tensorite_decoder *decoder;
    uint32_t *prompt, token;
    const float *logits;
    const char *text;
    size_t prompt_length, vocabulary, longest, logit_count, length;

    if (argc != 3) {
        fputs("usage: ask MODEL.gguf QUESTION\n", stderr);
        return 2;
    }
    check(tensorite_registry_new(TENSORITE_REGISTRY_DEFAULT, &registry));
    check(tensorite_gguf_open(argv[1], &gguf));
    check(tensorite_tokenizer_new(gguf, &tokenizer));
    check(tensorite_tokenizer_size(tokenizer, &vocabulary));
    check(tensorite_model_load(registry, gguf, NULL, &options, &model));
    check(tensorite_model_size(model, TENSORITE_MODEL_TRAINED_CONTEXT, &longest));
    check(tensorite_context_new(model, &options, &context));
    check(tensorite_sampler_from_gguf(gguf, UINT64_MAX, &sampler));
    check(tensorite_decoder_new(tokenizer, &decoder));

    encode(tokenizer, argv[2], &prompt, &prompt_length);
    check(tensorite_context_feed(context, prompt, prompt_length, TENSORITE_LOGITS_LAST, &logits, &logit_count));
    for (;;) {
        const uint32_t *history;
        size_t held, real = logit_count < vocabulary ? logit_count : vocabulary; /* The rest are padding. */
        bool ends;
        check(tensorite_context_tokens(context, &history, &held));
        check(tensorite_sampler_sample(sampler, logits, real, history, held, &token));
        check(tensorite_tokenizer_ends_turn(tokenizer, token, &ends));
        if (ends || held >= longest) break;
        if (held == options.length) check(tensorite_context_grow(context, options.length *= 2));
        check(tensorite_decoder_push(decoder, token, &text, &length));
        fwrite(text, 1, length, stdout);
        fflush(stdout);
        check(tensorite_context_feed(context, &token, 1, TENSORITE_LOGITS_LAST, &logits, &logit_count));
    }
    check(tensorite_decoder_finish(decoder, &text, &length));
    puts(text);

    tensorite_free(prompt);
    tensorite_decoder_free(decoder);
    tensorite_sampler_free(sampler);
    tensorite_context_free(context);
    tensorite_model_free(model);
    tensorite_tokenizer_free(tokenizer);
    tensorite_gguf_free(gguf);
    tensorite_registry_free(registry);
    return 0;
}
