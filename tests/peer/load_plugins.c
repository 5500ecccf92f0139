// Preloaded into a program of llama.cpp that would not read GGML_BACKEND_PATH, since its CPU code is linked in.

void ggml_backend_load_all(void);

__attribute__((constructor)) static void load(void) { ggml_backend_load_all(); }
