/* Reads the file that test_library.py wrote, `all.gguf`, and copies it to `copy.gguf` through the C API. */

#include "checks.h"
#include <math.h>

static void metadata(const tensorite_gguf *gguf) {
    const tensorite_gguf_entry *entry, *inner;
    const tensorite_string *words;
    const char *text;
    int64_t integer;
    double number;
    OK(tensorite_gguf_integer(gguf, "i16", &integer));
    OK(tensorite_gguf_number(gguf, "f32", &number));
    OK(tensorite_gguf_string(gguf, "text", &text));
    CHECK(integer == -300 && number == 0.5 && strcmp(text, "héllo") == 0);
    FAILS(tensorite_gguf_integer(gguf, "text", &integer), MALFORMED, "text should be a whole number");
    FAILS(tensorite_gguf_integer(gguf, "u64", &integer), MALFORMED, "fits i64");
    FAILS(tensorite_gguf_string(gguf, "words", &text), MALFORMED, "should be a string");
    FAILS(tensorite_gguf_number(gguf, "absent", &number), MALFORMED, "absent is missing");

    OK(tensorite_gguf_find(gguf, "words", &entry));
    words = entry->data;
    CHECK(entry->kind == TENSORITE_GGUF_STRING && entry->is_array && entry->count == 3);
    CHECK(words[1].length == 0 && words[2].length == 3 && memcmp(words[2].data, "a\0b", 4) == 0);
    OK(tensorite_gguf_find(gguf, "nested", &entry));
    inner = (const tensorite_gguf_entry *)entry->data + 1;
    CHECK(entry->kind == TENSORITE_GGUF_ARRAY && inner->kind == TENSORITE_GGUF_I32 && inner->count == 1);
    CHECK(*(const int32_t *)inner->data == 3);
    OK(tensorite_gguf_find(gguf, "absent", &entry));
    CHECK(!entry);
}

static void copy(const tensorite_gguf *gguf) {
    const tensorite_gguf_entry *entries;
    const tensorite_gguf_tensor *tensors;
    tensorite_writer *writer;
    size_t entry_count, tensor_count, bytes, expected;
    const void *data;
    OK(tensorite_gguf_entries(gguf, &entries, &entry_count));
    OK(tensorite_gguf_tensors(gguf, &tensors, &tensor_count));
    OK(tensorite_writer_new("copy.gguf", entries, entry_count, tensors, tensor_count, &writer));
    for (size_t i = 0; i < tensor_count; i++) {
        OK(tensorite_gguf_data(gguf, tensors[i].name, &data, &bytes));
        OK(tensorite_type_bytes(&tensors[i].type, &expected));
        CHECK(bytes == expected);
        OK(tensorite_writer_write(writer, data, bytes));
    }
    FAILS(tensorite_writer_write(writer, "x", 1), INVALID, "after the last tensor");
    OK(tensorite_writer_finish(writer));
    FAILS(tensorite_writer_finish(writer), INVALID, "has finished");
    FAILS(tensorite_writer_write(writer, "x", 1), INVALID, "has finished");
    tensorite_writer_free(writer);
}

/* The tensor `ramp` is 0, 1, 2... as q8_0 [2, 32]. */
static void blocks(const tensorite_gguf *gguf) {
    unsigned char again[68];
    float values[64];
    tensorite_type type;
    const void *data;
    size_t bytes;
    OK(tensorite_gguf_type(gguf, "ramp", &type));
    CHECK(type.dtype == TENSORITE_Q8_0 && type.rank == 2 && type.shape[0] == 2 && type.shape[1] == 32);
    OK(tensorite_gguf_data(gguf, "ramp", &data, &bytes));
    OK(tensorite_dequantize(type.dtype, data, bytes, values, 64));
    for (int i = 0; i < 64; i++) CHECK(fabs(values[i] - i) < 0.3);
    OK(tensorite_quantize(type.dtype, values, 64, again, sizeof again));
    OK(tensorite_dequantize(type.dtype, again, sizeof again, values, 64));
    for (int i = 0; i < 64; i++) CHECK(fabs(values[i] - i) < 0.6);
    FAILS(tensorite_quantize(type.dtype, values, 33, again, sizeof again), INVALID, "blocks of 32");
    FAILS(tensorite_dequantize(type.dtype, data, bytes, values, 640), INVALID, "680 bytes, not 68");
    FAILS(tensorite_quantize(TENSORITE_I32, values, 1, again, 4), INVALID, "i32");
    FAILS(tensorite_gguf_type(gguf, "absent", &type), MALFORMED, "absent");
}

static tensorite_status start(tensorite_gguf_entry entry) {
    tensorite_writer *writer;
    return tensorite_writer_new("never.gguf", &entry, 1, NULL, 0, &writer);
}

static void refusals(void) {
    tensorite_gguf_entry loop = {"loop", TENSORITE_GGUF_ARRAY, 1, 1, &loop};
    tensorite_gguf_tensor tensor = {"x", {TENSORITE_F32, 1, {2}}};
    const tensorite_gguf_tensor *listed;
    tensorite_writer *writer;
    tensorite_gguf *gguf;
    size_t count;
    FAILS(start(loop), INVALID, "nest");
    FAILS(start((tensorite_gguf_entry){NULL, TENSORITE_GGUF_U8, 0, 1, "x"}), INVALID, "`key` is null");
    FAILS(start((tensorite_gguf_entry){"k", TENSORITE_GGUF_U8, 0, 1, NULL}), INVALID, "key k: the argument `data`");
    FAILS(start((tensorite_gguf_entry){"k", TENSORITE_GGUF_U8, 0, 0, "x"}), INVALID, "count is 1, not 0");
    FAILS(start((tensorite_gguf_entry){"k", TENSORITE_GGUF_U8, 1, SIZE_MAX, "x"}), INVALID, "limit");
    FAILS(start((tensorite_gguf_entry){"k", 99, 0, 1, "x"}), INVALID, "99");
    FAILS(start((tensorite_gguf_entry){"k", TENSORITE_GGUF_STRING, 0, 1, &(tensorite_string){"\xff", 1}}), INVALID,
          "UTF-8");

    /* Neither a file that lacks bytes nor one that is given up appears. */
    OK(tensorite_writer_new("never.gguf", NULL, 0, &tensor, 1, &writer));
    OK(tensorite_writer_write(writer, "half", 4));
    FAILS(tensorite_writer_finish(writer), INVALID, "not been written in full");
    tensorite_writer_free(writer);
    OK(tensorite_writer_new("never.gguf", NULL, 0, &tensor, 1, &writer));
    tensorite_writer_free(writer);
    FAILS(tensorite_gguf_open("never.gguf", &gguf), IO, "never.gguf");
    FAILS(tensorite_gguf_open("cut.gguf", &gguf), MALFORMED, "cut.gguf");

    OK(tensorite_gguf_open("f64.gguf", &gguf));
    OK(tensorite_gguf_tensors(gguf, &listed, &count));
    CHECK(count == 1 && listed->type.dtype == TENSORITE_UNKNOWN_DTYPE && listed->type.shape[0] == 3);
    FAILS(tensorite_gguf_type(gguf, listed->name, &tensor.type), UNSUPPORTED, "f64");
    tensorite_gguf_free(gguf);
}

int main(void) {
    tensorite_gguf *gguf;
    OK(tensorite_gguf_open("all.gguf", &gguf));
    metadata(gguf);
    copy(gguf);
    blocks(gguf);
    tensorite_gguf_free(gguf);
    refusals();
    return 0;
}
