// Reading a built folder's files, and proving them whole.
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "built/built.h"

int regblock_report(RegblockError *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  if (error) vsnprintf(error->message, sizeof error->message, format, values);
  va_end(values);
  return -1;
}

int regblock_join(char path[REGBLOCK_LONGEST_PATH], const char *folder, const char *name, RegblockError *error) {
  _Bool fits = snprintf(path, REGBLOCK_LONGEST_PATH, "%s/%s", folder, name) < REGBLOCK_LONGEST_PATH;
  return fits ? 0 : regblock_report(error, "the path of %s is too long", name);
}

int regblock_map(const char *path, RegblockMapping *mapping, RegblockError *error) {
  int file = open(path, O_RDONLY | O_CLOEXEC);
  char first;  // reading it refuses a folder by name
  int64_t bytes = file < 0 || read(file, &first, 1) < 0 ? -1 : lseek(file, 0, SEEK_END);
  const char *data = bytes < 0 ? MAP_FAILED : bytes ? mmap(0, bytes, PROT_READ, MAP_PRIVATE, file, 0) : "";
  int cause = errno;
  if (file >= 0) close(file);
  if (data == MAP_FAILED) return regblock_report(error, "can't read %s: %s", path, strerror(cause));
  *mapping = (RegblockMapping){data, bytes};
  return 0;
}

void regblock_unmap(RegblockMapping *mapping) {
  if (mapping->bytes) munmap((void *)mapping->data, mapping->bytes);
  *mapping = (RegblockMapping){};
}

// zlib's CRC-32, eight bytes at a time. `tables[n][b]` is the remainder of byte `b` followed by `n` zero bytes.
static uint32_t checksum(const uint8_t *data, int64_t bytes) {
  uint32_t tables[8][256], sum = ~0U;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (int zeros = 0; zeros < 8; tables[zeros++][byte] = remainder)
      for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1 ? 0xEDB88320 : 0);
  }
  for (; bytes >= 8; bytes -= 8, data += 8) {
    uint32_t next = 0;
#pragma unroll
    for (int index = 7; index >= 0; --index)
      next ^= tables[7 - index][(uint8_t)(data[index] ^ (uint64_t)sum >> 8 * index)];
    sum = next;
  }
  while (bytes--) sum = sum >> 8 ^ tables[0][(uint8_t)(sum ^ *data++)];
  return ~sum;
}

int regblock_map_intact(const char *folder, const RegblockFile *file, RegblockMapping *mapping, RegblockError *error) {
  char path[REGBLOCK_LONGEST_PATH];
  if (regblock_join(path, folder, file->name, error) || regblock_map(path, mapping, error)) return -1;
  if (mapping->bytes == file->bytes && checksum((const uint8_t *)mapping->data, mapping->bytes) == file->checksum)
    return 0;
  regblock_unmap(mapping);
  return regblock_report(error, "%s is damaged, or is from another build; copy or build the folder again", path);
}
