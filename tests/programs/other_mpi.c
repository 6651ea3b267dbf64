// With -DLIBRARY, an MPI that nobody knows. With -DTOOL, another profiler. Else their program.
#include <stdio.h>
#include <string.h>

int MPI_Init(int *, char ***), MPI_Barrier(long), PMPI_Barrier(long);

#if defined(LIBRARY)
int PMPI_Get_library_version(char *text, int *length) { return strcpy(text, "Toy MPI"), *length = 7, 0; }
int MPI_Init(int *count, char ***words) { return count || words; }
int MPI_Barrier(long comm) { return comm >> 40; }
#elif defined(TOOL)
int MPI_Barrier(long comm) { return puts("tool"), PMPI_Barrier(comm); }
#else
int main(void) { return MPI_Init(NULL, NULL) + printf("%d\n", MPI_Barrier(7L << 40)) - 2; }
#endif
