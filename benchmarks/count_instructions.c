/* A qemu plugin that counts how often each block of the guest's code runs.
 * When the guest seeks to the offset MARK of no file, it writes one line of "address instructions," and starts anew. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* The few declarations that are needed of version 1 of the plugin interface. */
typedef uint64_t plugin;
size_t qemu_plugin_tb_n_insns(void *);
uint64_t qemu_plugin_tb_vaddr(void *);
void qemu_plugin_register_vcpu_tb_exec_inline(void *, int, void *, uint64_t);
void qemu_plugin_register_vcpu_tb_trans_cb(plugin, void (*)(plugin, void *));
void qemu_plugin_register_vcpu_syscall_cb(plugin, void (*)(plugin, unsigned, int64_t, uint64_t, uint64_t));
int qemu_plugin_version = 1;

enum { LSEEK = 62, ADD_TO_COUNTER = 0 };
struct block { uint64_t instructions, address; struct block *next; };
static struct block *blocks;
static FILE *counts;

static void follow_block(plugin self, void *translated) {
    struct block *block = calloc(1, sizeof *block);
    block->address = qemu_plugin_tb_vaddr(translated);
    block->next = __atomic_exchange_n(&blocks, block, __ATOMIC_SEQ_CST);
    qemu_plugin_register_vcpu_tb_exec_inline(translated, ADD_TO_COUNTER, &block->instructions, qemu_plugin_tb_n_insns(translated));
}

static void write_counts(plugin self, unsigned cpu, int64_t call, uint64_t file, uint64_t offset) {
    if (call != LSEEK || (int)file != -1 || offset != MARK) return;
    for (struct block *block = blocks; block; block->instructions = 0, block = block->next)
        if (block->instructions) fprintf(counts, "%lu %lu,", block->address, block->instructions);
    fputc('\n', counts);
    fflush(counts);
}

int qemu_plugin_install(plugin self, void *info, int argc, char **argv) {
    counts = fopen(getenv("COUNTS"), "w");
    qemu_plugin_register_vcpu_tb_trans_cb(self, follow_block);
    qemu_plugin_register_vcpu_syscall_cb(self, write_counts);
    return !counts;
}
