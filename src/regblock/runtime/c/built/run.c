// A built folder's `run` program. It opens the library itself, because a damaged one would crash the loader.
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "built/built.h"

#define USAGE \
  "usage: run IN_DIR OUT_DIR [--target T] [--threads N]\n" \
  "Reads each input from IN_DIR/NAME.npy, and writes each output to OUT_DIR/NAME.npy. manifest.json lists them."
#define CALL(function, ...) ((__typeof__(&function))dlsym(library, #function))(__VA_ARGS__)

enum { BAD_INPUT = 2 };
static RegblockError error;

static void stop_if(int has_failed) {
  if (!has_failed) return;
  dprintf(STDERR_FILENO, "error: %s\n", error.message);
  exit(BAD_INPUT);
}

static const char *own_folder(void) {
  static char path[REGBLOCK_LONGEST_PATH];
  if (readlink("/proc/self/exe", path, sizeof path - 1) < 0)
    stop_if(regblock_report(&error, "can't find this program's folder through /proc/self/exe: %s", strerror(errno)));
  *strrchr(path, '/') = 0;
  return path;
}

static void *open_library(const char *folder) {
  char path[REGBLOCK_LONGEST_PATH];
  RegblockMapping mapping;
  stop_if(regblock_map_intact(folder, &regblock_built_library, &mapping, &error));
  regblock_unmap(&mapping);
  regblock_join(path, folder, regblock_built_library.name, &error);
  void *library = dlopen(path, RTLD_NOW);
  if (!library) stop_if(regblock_report(&error, "%s", dlerror()));
  return library;
}

int main(int count, char **arguments) {
  const char *folders[2], *target = 0;
  char *end = "", path[REGBLOCK_LONGEST_PATH];
  int64_t given = 0, threads = 0;
  for (int index = 1; index < count; ++index) {
    const char *argument = arguments[index];
    if (!strcmp(argument, "--help") || !strcmp(argument, "-h")) return dprintf(STDOUT_FILENO, USAGE "\n"), 0;
    if (!strcmp(argument, "--target") && index + 1 < count) target = arguments[++index];
    else if (!strcmp(argument, "--threads") && index + 1 < count) threads = strtol(arguments[++index], &end, 10);
    else if (*argument && *argument != '-' && given < 2) folders[given++] = argument;
    else stop_if(regblock_report(&error, "can't use the argument '%s'\n" USAGE, argument));
  }
  if (*end || threads != (int)threads) stop_if(regblock_report(&error, "--threads takes a number"));
  if (given < 2) stop_if(regblock_report(&error, "two folders are needed\n" USAGE));

  const char *folder = own_folder();
  void *library = open_library(folder);
  RegblockModel *model = CALL(regblock_model_open, folder, target, threads, &error);
  stop_if(!model);
  const char *(*problem)(void) =
      strncmp(CALL(regblock_model_target, model), "nnpa", 4) ? 0 : dlsym(library, "regblock_zdnn_problem");
  if (problem && *problem())
    dprintf(STDERR_FILENO, "warning: NNPA is not used, because %s; the model runs on the vector unit\n", problem());
  const RegblockArgument *taken = CALL(regblock_model_inputs), *made = CALL(regblock_model_outputs);
  RegblockTensor *inputs = calloc(regblock_count_arguments(taken) + regblock_count_arguments(made) + 1, sizeof *inputs);
  if (!inputs) stop_if(regblock_report(&error, "out of memory"));
  RegblockTensor *outputs = inputs + regblock_count_arguments(taken);
  for (int64_t index = 0; taken[index].name; ++index)
    stop_if(regblock_join(path, folders[0], taken[index].file, &error) ||
            regblock_read_npy(path, &taken[index], &inputs[index], &error));
  stop_if(CALL(regblock_model_run, model, inputs, outputs, &error));
  if (mkdir(folders[1], 0777) && errno != EEXIST)
    stop_if(regblock_report(&error, "can't make %s: %s", folders[1], strerror(errno)));
  for (int64_t index = 0; made[index].name; ++index)
    stop_if(regblock_join(path, folders[1], made[index].file, &error) ||
            regblock_write_npy(path, &made[index], &outputs[index], &error));
  dprintf(STDOUT_FILENO, "Ran on %s. Wrote the outputs to %s.\n", CALL(regblock_model_target, model), folders[1]);
  return 0;
}
