/* Makes file operations under one folder fail, for tools/checks/faults.py. Loaded with LD_PRELOAD,
   it stands before the C library, so it meets TensorStore's calls as well as Python's.

   A point is a call and a path, such as "rename run/run.json", with * for each random name. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { KILL = -1, HERE = -100 /* AT_FDCWD */, LONGEST = 4096 };
static char root[LONGEST], target[LONGEST], seen[1 << 22];
static size_t seen_length;
static int error, hits;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* From now on `point` fails with `code`. After a KILL every call fails, so no cleanup gets
   through. With a code of 0 the points are only listed; with an empty folder nothing happens. */
void faults_arm(const char *folder, const char *point, int code) {
  pthread_mutex_lock(&lock);
  strcpy(root, folder), strcpy(target, point);
  error = code, hits = 0, seen[seen_length = 0] = 0;
  pthread_mutex_unlock(&lock);
}
int faults_hits(void) { return hits; }
const char *faults_seen(void) { return seen; }

/* `name` is relative to the open file `fd`, or is null for that file itself. */
static int fails(const char *call, int fd, const char *name) {
  char path[2 * LONGEST] = "", link[64], point[2 * LONGEST + 16];
  if (!*root) return 0;
  if (fd != HERE && !(name && *name == '/')) {
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, LONGEST) < 0) return 0;
    if (name) strcat(path, "/");
  }
  if (name) strncat(path, name, LONGEST - 2);
  pthread_mutex_lock(&lock);
  int code = 0;
  if (*root && !strncmp(path, root, strlen(root))) {
    char *out = point + sprintf(point, "%s ", call);
    for (const char *in = path + strlen(root); *in;) {
      size_t digits = strspn(in, "0123456789abcdef");
      if (digits >= 8) *out++ = '*', in += digits;
      else *out++ = *in++;
    }
    *out = 0;
    if (!error && seen_length + sizeof point < sizeof seen)
      seen_length += sprintf(seen + seen_length, "%s\n", point);
    if (error && (!strcmp(point, target) || (error == KILL && hits)))
      hits++, code = error == KILL ? EIO : error;
  }
  pthread_mutex_unlock(&lock);
  if (code) errno = code;
  return code;
}

/* Every argument of these calls fits a word, so one signature serves all. */
#define WRAP(function, call, fd, name, failure)                        \
  long wrapped_##function(long a, long b, long c, long d, long e)      \
      __asm__(#function);                                              \
  long wrapped_##function(long a, long b, long c, long d, long e) {    \
    static long (*real)(long, long, long, long, long);                 \
    if (!real) real = dlsym(RTLD_NEXT, #function);                     \
    if (fails(call, (int)(fd), (const char *)(name))) return failure;  \
    return real(a, b, c, d, e);                                        \
  }
#define BY_NAME(function, call) WRAP(function, call, HERE, a, -1)
#define BY_FILE(function, call) WRAP(function, call, a, 0, -1)
#define OPENING(flags) ((flags) & 3 ? "create" : "open")

BY_NAME(open, OPENING(b)) BY_NAME(open64, OPENING(b))
WRAP(openat, OPENING(c), a, b, -1) WRAP(openat64, OPENING(c), a, b, -1)
BY_NAME(stat, "stat") BY_NAME(stat64, "stat") BY_NAME(lstat, "stat") BY_NAME(lstat64, "stat")
WRAP(__xstat64, "stat", HERE, b, -1) WRAP(__lxstat64, "stat", HERE, b, -1)
WRAP(opendir, "list", HERE, a, 0)
BY_FILE(read, "read") BY_FILE(pread, "read") BY_FILE(pread64, "read")
BY_FILE(write, "write") BY_FILE(writev, "write") BY_FILE(pwrite, "write") BY_FILE(pwrite64, "write")
BY_FILE(fsync, "sync") BY_FILE(fdatasync, "sync")
BY_NAME(mkdir, "mkdir") BY_NAME(rename, "rename") WRAP(renameat, "rename", a, b, -1)
BY_NAME(truncate, "empty") BY_NAME(truncate64, "empty")
BY_NAME(unlink, "delete") BY_NAME(rmdir, "delete") WRAP(unlinkat, "delete", a, b, -1)
