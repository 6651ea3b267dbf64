// Finding the functions that we stand in for, and staying invisible where there are none.
//
// Our symbols have a hidden version. The loader binds calls to them, but dlsym passes them over,
// so a program that probes for MPI with dlsym gets the answer that it would get without us.

struct search {
    int countdown;
    struct dl_phdr_info found;
};

static int count_down(struct dl_phdr_info *object, size_t size, void *data) {
    struct search *search = data;
    (void)size;
    memcpy(&search->found, object, offsetof(struct dl_phdr_info, dlpi_phnum) + sizeof(ElfW(Half)));
    return search->countdown-- == 0;
}

// One at a time, since calling dlopen from within dl_iterate_phdr can deadlock.
static bool loaded_object(int index, struct dl_phdr_info *object) {
    struct search search = {.countdown = index};
    bool exists = dl_iterate_phdr(count_down, &search);
    *object = search.found;
    return exists;
}

static RARE void *find_symbol(const char *name) {
    if (!dlsym) return NULL;
    int saved = errno;
    void *symbol = dlsym(RTLD_NEXT, name);
    struct dl_phdr_info object;
    // Python loads MPI into a scope of its own.
    for (int index = 1; !symbol && loaded_object(index, &object); index++) {
        void *library = dlopen(object.dlpi_name, RTLD_LAZY | RTLD_NOLOAD);
        if (library && !(symbol = dlsym(library, name))) dlclose(library);
    }
    dlerror();
    errno = saved;
    return symbol;
}

static int absent(word first, ...) {
    (void)first;
    return 1;
}

static RARE mpi_function resolve(mpi_function *real, const char *name) {
    void *symbol = find_symbol(name);
    return symbol ? *real = (mpi_function)symbol : absent;
}

extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char __etext[] __attribute__((visibility("hidden")));

static void clear_slot(uintptr_t slot, uintptr_t read_only_start, uintptr_t read_only_end) {
    uintptr_t size = sysconf(_SC_PAGESIZE), page = slot & -size;
    bool is_read_only = slot >= read_only_start && page + size <= read_only_end;
    if (is_read_only && mprotect((void *)page, size, PROT_READ | PROT_WRITE)) return;
    *(void **)slot = NULL;
    if (is_read_only) mprotect((void *)page, size, PROT_READ);
}

static void hide_from(const struct dl_phdr_info *object) {
    uintptr_t base = object->dlpi_addr, tags[DT_NUM] = {0}, guarded[2] = {0}, relative = 0;
    for (const ElfW(Phdr) *part = object->dlpi_phdr;
         part < object->dlpi_phdr + object->dlpi_phnum; part++) {
        if (part->p_type == PT_GNU_RELRO)
            guarded[0] = base + part->p_vaddr, guarded[1] = guarded[0] + part->p_memsz;
        if (part->p_type != PT_DYNAMIC) continue;
        for (const ElfW(Dyn) *entry = (void *)(base + part->p_vaddr); entry->d_tag; entry++) {
            if (entry->d_tag > 0 && entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
            if (entry->d_tag == DT_RELACOUNT) relative = entry->d_un.d_val;
        }
    }
#define TABLE(tag) (void *)(tags[tag] < base ? tags[tag] + base : tags[tag])
    const ElfW(Rela) *relocations = TABLE(DT_RELA);
    const ElfW(Sym) *symbols = TABLE(DT_SYMTAB);
    const char *names = TABLE(DT_STRTAB);
    for (size_t i = relative; i < tags[DT_RELASZ] / sizeof *relocations; i++) {
        const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(relocations[i].r_info)];
        if (ELF64_ST_BIND(symbol->st_info) != STB_WEAK || symbol->st_shndx != SHN_UNDEF) continue;
        const char *name = names + symbol->st_name, **slot = (void *)(base + relocations[i].r_offset);
        if ((strstr(name, "MPI_") || strstr(name, "roctx")) && *slot >= __ehdr_start && *slot < __etext && !find_symbol(name))
            clear_slot((uintptr_t)slot, guarded[0], guarded[1]);
    }
}

// A weak reference to a function that no MPI provides must be null, as it is without us.
__attribute__((constructor)) static void hide_absent_functions(void) {
    struct dl_phdr_info object;
    for (int index = 0; loaded_object(index, &object); index++) hide_from(&object);
}
