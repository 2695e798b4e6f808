/* Loading the library starts nothing, using it loads no GPU library, and dlclose leaves it working. */
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <string.h>

static int entries(const char *path) {
    DIR *folder = opendir(path);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static int is_mapped(const char *name) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    int found = 0;
    while (fgets(line, sizeof line, maps)) found |= strstr(line, name) != NULL;
    fclose(maps);
    return found;
}

#define FIND(name) __typeof__(name) *name = dlsym(library, #name)

int main(void) {
    int threads = entries("/proc/self/task"), descriptors = entries("/proc/self/fd"), version, value = 7;
    assert(!is_mapped("/libnccl.so"));
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    assert(library);
    FIND(ncclGetVersion);
    FIND(ncclCommInitAll);
    FIND(ncclAllReduce);
    FIND(ncclCommDestroy);
    assert(ncclGetVersion(&version) == ncclSuccess && version == NCCL_VERSION_CODE && version >= 22800);
    assert(entries("/proc/self/task") == threads && entries("/proc/self/fd") == descriptors);

    ncclComm_t comm;
    assert(ncclCommInitAll(&comm, 1, NULL) == ncclSuccess);
    assert(dlclose(library) == 0 && is_mapped("/libnccl.so"));
    assert(ncclAllReduce(&value, &version, 1, ncclInt, ncclSum, comm, NULL) == ncclSuccess && version == 7);
    assert(ncclCommDestroy(comm) == ncclSuccess);
    assert(!is_mapped("/libcuda"));
    puts("ok");
    return 0;
}
