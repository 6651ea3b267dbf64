# The counters of listed.yaml, in the earlier schema.
SQ_JOBS:
  description: Jobs started.
  architectures:
    gfx942/gfx1030: {block: SQ, event: 4}
TCC_FOUND:
  description: Lines found.
  architectures:
    gfx942: {block: TCC, event: 17}
    gfx90a: {block: TCC, event: 0}
JobsPerUnit:
  description: Jobs for each compute unit.
  architectures:
    gfx942:
      expression: reduce(SQ_JOBS,sum)/(simd_count/simd_per_cu)
