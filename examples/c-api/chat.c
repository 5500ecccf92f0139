/* Streams a chat model's reply to one question, through the engine.
 *
 *     cc chat.c -o chat $(pkg-config --cflags --libs tensorite)
 *     ./chat $(tensorite pull hf:HuggingFaceTB/SmolLM2-135M-Instruct) "Name three rivers."
 */

#include <stdio.h>
#include <stdlib.h>
#include <tensorite.h>

static void check(tensorite_status status) {
    if (status != TENSORITE_SUCCESS) {
        fprintf(stderr, "error: %s\n", tensorite_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    tensorite_registry *registry;
    tensorite_gguf *gguf;
    tensorite_model *model;
    tensorite_engine *engine;
    tensorite_reply *reply;
    tensorite_event event;

    if (argc != 3) {
        fputs("usage: chat MODEL.gguf QUESTION\n", stderr);
        return 2;
    }
    check(tensorite_registry_new(TENSORITE_REGISTRY_DEFAULT, &registry));
    check(tensorite_gguf_open(argv[1], &gguf));
    check(tensorite_model_load(registry, gguf, NULL, NULL, &model));
    check(tensorite_engine_new(model, gguf, NULL, NULL, &engine));
    check(tensorite_engine_chat(engine, &(tensorite_message){"user", argv[2]}, 1, NULL, &reply));
    do {
        check(tensorite_reply_next(reply, &event));
        if (event.kind == TENSORITE_EVENT_TEXT) fwrite(event.text, 1, event.length, stdout);
        fflush(stdout);
    } while (event.kind != TENSORITE_EVENT_FINISH);
    putchar('\n');

    tensorite_reply_free(reply);
    tensorite_engine_free(engine);
    tensorite_model_free(model);
    tensorite_gguf_free(gguf);
    tensorite_registry_free(registry);
    return 0;
}
