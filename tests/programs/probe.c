// Looks for MPI in the ways that libraries with optional MPI do.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

extern int MPI_Init(int *, char ***) __attribute__((weak));
extern int PMPI_Barrier(int) __attribute__((weak));

int main(void) {
    int found = dlsym(RTLD_DEFAULT, "MPI_Init") != NULL, has_error = dlerror() != NULL;
    printf("%d %d %d %d\n", MPI_Init != NULL, PMPI_Barrier != NULL, found, has_error);
    return 0;
}
