# Invented counters, in the later of AMD's schemas.
rocprofiler-sdk:
  counters-schema-version: 1
  counters:
  - name: SQ_JOBS
    description: Jobs started.
    definitions:
    - {architectures: [gfx942, gfx1030], block: SQ, event: 4}
  - name: TCC_FOUND
    description: Lines found.
    definitions:
    - {architectures: [gfx942], block: TCC, event: 17}
    - {architectures: [gfx90a], block: TCC, event: 0}
  - name: JobsPerUnit
    description: Jobs for each compute unit.
    definitions:
    - architectures: [gfx942]
      expression: reduce(SQ_JOBS,sum)/(simd_count/simd_per_cu)
