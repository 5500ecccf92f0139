/* Chats through an engine, with a model that always answers "Hé€!". */

#include "checks.h"

static char answer[64];

/* Reads a reply into `answer`, frees it, and gives its last event, whose text is then gone. */
static tensorite_event finish(tensorite_reply *reply) {
    tensorite_event event, after;
    answer[0] = 0;
    for (;;) {
        OK(tensorite_reply_next(reply, &event));
        if (event.kind == TENSORITE_EVENT_FINISH) break;
        CHECK(event.kind == TENSORITE_EVENT_TEXT && strlen(event.text) == event.length);
        strcat(answer, event.text);
    }
    CHECK(!strcmp(event.text, event.reason == TENSORITE_FINISH_STOP ? "€" : ""));
    FAILS(tensorite_reply_next(reply, &after), INVALID, "the reply has ended");
    tensorite_reply_free(reply);
    return event;
}

int main(int argc, char **argv) {
    const tensorite_reply_options plain = TENSORITE_REPLY_DEFAULTS;
    tensorite_engine_options options = TENSORITE_ENGINE_DEFAULTS;
    tensorite_context_options context = TENSORITE_CONTEXT_DEFAULTS;
    tensorite_sampler_options sampling = TENSORITE_SAMPLER_DEFAULTS;
    tensorite_reply_options asked = plain;
    tensorite_message message = {"user", "hi"};
    const char *stop[] = {"€", NULL}, *json = "{\"messages\": [{\"role\": \"user\", \"content\": \"hi-there,-you\"}]}";
    tensorite_registry *registry;
    tensorite_gguf *gguf;
    tensorite_model *model;
    tensorite_sampler *sampler;
    tensorite_engine *engine;
    tensorite_reply *reply, *other;
    tensorite_event event;
    CHECK(argc == 2);
    OK(tensorite_registry_new(TENSORITE_REGISTRY_BUILT_IN, &registry));
    OK(tensorite_gguf_open(argv[1], &gguf));
    OK(tensorite_model_load(registry, gguf, NULL, NULL, &model));
    options.sequences = 0;
    FAILS(tensorite_engine_new(model, gguf, &options, NULL, &engine), INVALID, "at least one request");
    options.sequences = 2, options.longest = 21, options.draft = model;
    OK(tensorite_engine_new(model, gguf, &options, &context, &engine));
    tensorite_model_free(model);
    tensorite_gguf_free(gguf);
    tensorite_registry_free(registry);

    OK(tensorite_engine_chat(engine, &message, 1, NULL, &reply));
    event = finish(reply);
    CHECK(!strcmp(answer, "Hé€!") && event.reason == TENSORITE_FINISH_END_OF_TURN);
    CHECK(event.prompt_tokens == 8 && event.cached_tokens == 0 && event.reply_tokens == 7);

    asked.stop = stop, asked.stop_count = 2;
    FAILS(tensorite_engine_chat(engine, &message, 1, &asked, &reply), INVALID, "`stop[1]` is null");
    asked.stop_count = 1;
    OK(tensorite_engine_chat(engine, &message, 1, &asked, &reply));
    asked = plain, asked.max_tokens = 1;
    OK(tensorite_engine_chat(engine, &message, 1, &asked, &other));
    CHECK(finish(reply).reason == TENSORITE_FINISH_STOP && !strcmp(answer, "Hé"));
    CHECK(finish(other).reason == TENSORITE_FINISH_MAX_TOKENS && !strcmp(answer, "H"));

    sampling.temperature = 0;
    OK(tensorite_sampler_new(&sampling, &sampler));
    asked = plain, asked.sampler = sampler, asked.json_schema = "{\"const\": 42}";
    OK(tensorite_engine_chat(engine, &message, 1, &asked, &reply));
    tensorite_sampler_free(sampler);
    finish(reply);
    CHECK(!strcmp(answer, "42"));

    /* One reply is cancelled, and the other outlives the engine's handle. */
    FAILS(tensorite_engine_chat_json(engine, "{}", NULL, &reply), INVALID, "no messages");
    OK(tensorite_engine_chat_json(engine, json, NULL, &other));
    OK(tensorite_engine_chat_json(engine, json, NULL, &reply));
    tensorite_reply_free(other);
    tensorite_engine_free(engine);
    CHECK(finish(reply).reason == TENSORITE_FINISH_CONTEXT_FULL && !strcmp(answer, "Hé"));
    return 0;
}
