/* Greedy decoding with llama.cpp: llama_cpp MODEL THREADS.

   It prints the instruction sets that llama.cpp was built for. Then it reads requests, each the
   number of new tokens, the prompt's length and its tokens, and prints each new token on a line. */

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

#define LONGEST 256

static void only_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char **given) {
    llama_log_set(only_errors, 0);
    ggml_backend_load_all();
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(given[1], llama_model_default_params());
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = LONGEST, settings.n_threads = settings.n_threads_batch = atoi(given[2]);
    struct llama_context *context = model ? llama_init_from_model(model, settings) : 0;
    if (!context) return 1;
    const int words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    setlinebuf(stdout);
    puts(llama_print_system_info());
    llama_token tokens[LONGEST];
    for (int wanted, length; scanf("%d %d", &wanted, &length) == 2;) {
        if (wanted + length > LONGEST) return 1;
        for (int i = 0; i < length; i++)
            if (scanf("%d", tokens + i) != 1) return 1;
        llama_memory_clear(llama_get_memory(context), false);
        for (; wanted--; length = 1) {
            if (llama_decode(context, llama_batch_get_one(tokens, length))) return 1;
            const float *logits = llama_get_logits_ith(context, -1);
            int best = 0;
            float most = logits[0];
            for (int word = 1; word < words; word++)
                if (logits[word] > most) most = logits[best = word];
            printf("%d\n", tokens[0] = best);
        }
    }
}
