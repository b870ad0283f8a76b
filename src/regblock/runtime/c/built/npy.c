// NumPy's .npy files. Any version, byte order and axis order is read; what is written is little-endian everywhere.
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "built/built.h"

enum { IS_BIG_ENDIAN = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__, LONGEST_HEADER = 4096 };
#define MAGIC "\x93NUMPY"

typedef struct {
  char order, kind;
  int64_t item_size, rank, length;
  _Bool is_column_major;
} Header;

// The first letter of a type's name, except that NumPy saves bfloat16 as raw bytes.
static char kind_of(const RegblockArgument *argument) {
  return strcmp(argument->type, "bfloat16") ? *argument->type : 'V';
}

static void swap_bytes(char *data, int64_t bytes, int64_t size) {
  for (char *item = data; item < data + bytes; item += size)
    for (char *low = item, *high = item + size - 1, kept; low < high; ++low, --high)
      kept = *low, *low = *high, *high = kept;
}

// What follows a key of the header's dictionary, after any opening quote. It is empty if there is no such key.
static char *value_of(const char *text, const char *key) {
  char *found = strstr(text, key);
  return found ? found + strlen(key) + strspn(found + strlen(key), "'\": ") : "";
}

static _Bool parse_header(const RegblockMapping *file, Header *header, int64_t shape[REGBLOCK_MOST_AXES]) {
  const uint8_t *start = (const uint8_t *)file->data;
  if (file->bytes < 12 || memcmp(start, MAGIC, 6) || start[6] < 1 || start[6] > 3) return 0;
  int64_t before = start[6] == 1 ? 10 : 12, length = 0;
  for (int64_t place = before - 1; place >= 8; --place) length = length << 8 | start[place];
  if ((header->length = before + length) > file->bytes) return 0;
  char text[LONGEST_HEADER] = "";
  memcpy(text, start + before, length < LONGEST_HEADER ? length : LONGEST_HEADER - 1);  // the rest can only be padding
  char *type = value_of(text, "descr"), *order = value_of(text, "fortran_order"), *next = value_of(text, "shape");
  if (strlen(type) < 3 || !strchr("<>|=", *type) || (*order != 'T' && *order != 'F') || *next++ != '(') return 0;
  header->order = type[0], header->kind = type[1], header->item_size = strtol(type + 2, 0, 10);
  header->is_column_major = *order == 'T';
  for (header->rank = 0; *(next += strspn(next, ", L")) != ')'; ++header->rank) {
    if (*next < '0' || *next > '9' || header->rank == REGBLOCK_MOST_AXES) return 0;
    shape[header->rank] = strtol(next, &next, 10);
  }
  return 1;
}

static void copy_column_major(char *to, const char *from, int64_t bytes, const Header *header, const int64_t *shape) {
  for (int64_t size = header->item_size, element = 0; element < bytes / size; ++element) {
    int64_t place = 0;
    for (int64_t axis = 0, rest = element; axis < header->rank; rest /= shape[axis++])
      place = place * shape[axis] + rest % shape[axis];
    memcpy(to + place * size, from + element * size, size);
  }
}

static int read_mapped(const char *path, const RegblockMapping *file, const RegblockArgument *argument,
                       RegblockTensor *tensor, RegblockError *error) {
  Header header;
  if (!parse_header(file, &header, tensor->shape))
    return regblock_report(error, "%s is damaged, or is not a .npy file of numbers", path);
  if (header.kind != kind_of(argument) || header.item_size != argument->item_size) {
    const char *kind = header.kind == 'f' ? "float" : header.kind == 'i' ? "int" : header.kind == 'u' ? "uint" : 0;
    char held[32];
    if (kind) snprintf(held, sizeof held, "%s%ld", kind, 8 * header.item_size);
    else snprintf(held, sizeof held, "%s", header.kind == 'b' ? "bool" : "another type");
    return regblock_report(error, "%s holds %s, but the model takes %s; convert it with .astype('%s')", path, held,
                           argument->type, argument->type);
  }
  if (header.rank != argument->rank)
    return regblock_report(error, "%s has %ld axes, but the model takes %ld", path, header.rank, argument->rank);
  int64_t bytes = regblock_tensor_bytes(argument, tensor);
  if (bytes < 0 || bytes > file->bytes - header.length)
    return regblock_report(error, "%s is damaged: it is cut short", path);
  if (!(tensor->data = malloc(bytes ?: 1))) return regblock_report(error, "there is no memory for %s", path);
  if (header.is_column_major)
    copy_column_major(tensor->data, file->data + header.length, bytes, &header, tensor->shape);
  else memcpy(tensor->data, file->data + header.length, bytes);
  if (header.order != '=' && (header.order == '>') != IS_BIG_ENDIAN) swap_bytes(tensor->data, bytes, header.item_size);
  return 0;
}

int regblock_read_npy(const char *path, const RegblockArgument *argument, RegblockTensor *tensor,
                      RegblockError *error) {
  RegblockMapping file;
  if (regblock_map(path, &file, error)) return -1;
  int status = read_mapped(path, &file, argument, tensor, error);
  regblock_unmap(&file);
  return status;
}

static _Bool write_all(int file, const char *data, int64_t bytes) {
  for (int64_t count; bytes; data += count, bytes -= count)
    if ((count = write(file, data, bytes)) <= 0) return 0;
  return 1;
}

// From the file at `path`, if there is one. The oldest glibc exports no `stat`.
static _Bool inherit_permissions(const char *path, int file) {
  struct stat older;
  if (syscall(SYS_newfstatat, (long)AT_FDCWD, path, &older, 0L)) return 1;
  syscall(SYS_fchown, (long)file, -1L, (long)older.st_gid);  // only a group's members can give it a file
  return !syscall(SYS_fchmod, (long)file, (long)older.st_mode & 0777);
}

// An older file is replaced only once the new one is whole.
int regblock_write_npy(const char *path, const RegblockArgument *argument, RegblockTensor *tensor,
                       RegblockError *error) {
  char header[LONGEST_HEADER], temporary[REGBLOCK_LONGEST_PATH + 32];
  int length = snprintf(header, sizeof header, MAGIC "\1...{'descr': '%c%c%ld', 'fortran_order': False, 'shape': (",
                        argument->item_size > 1 ? '<' : '|', kind_of(argument), argument->item_size);
  for (int64_t axis = 0; axis < argument->rank; ++axis)
    length += snprintf(header + length, 32, "%ld,", tensor->shape[axis]);
  length += snprintf(header + length, 96, ")}%*s\n", -(length + 3) & 63, "");
  header[7] = 0, header[8] = length - 10, header[9] = (length - 10) >> 8;
  int64_t bytes = regblock_tensor_bytes(argument, tensor);
  if (IS_BIG_ENDIAN) swap_bytes(tensor->data, bytes, argument->item_size);

  snprintf(temporary, sizeof temporary, "%s.%d.partial", path, getpid());
  int file = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file >= 0 && inherit_permissions(path, file) && write_all(file, header, length) &&
      write_all(file, tensor->data, bytes) && !close(file) && !rename(temporary, path))
    return 0;
  regblock_report(error, "can't write %s: %s", path, strerror(errno));
  if (file >= 0) unlink(temporary);
  return -1;
}
