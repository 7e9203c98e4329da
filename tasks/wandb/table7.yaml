# Made by `wudabench sweep-file`.
name: 'Table 7: running time'
project: wudabench
program: wudabench
command:
- ${env}
- ${program}
- run
- --wandb
- ${args}
method: grid
parameters:
  profile:
    value: paper
  cell:
    values:
    - synd-mnist S20 dan cohort_size=1
    - synd-mnist S20 dann cohort_size=1
    - synd-mnist S20 atda cohort_size=1
    - synd-mnist S20 tcl cohort_size=1
    - synd-mnist S20 co-tcl cohort_size=1
    - synd-mnist S20 co-atda cohort_size=1
    - synd-mnist S20 bnet cohort_size=1
    - synd-mnist S20 source-only cohort_size=1
    - synd-mnist P20 dan
    - synd-mnist P45 dan
    - synd-mnist S20 dan
    - synd-mnist S45 dan
    - synd-mnist P20 dann
    - synd-mnist P45 dann
    - synd-mnist S20 dann
    - synd-mnist S45 dann
    - synd-mnist P20 atda
    - synd-mnist P45 atda
    - synd-mnist S20 atda
    - synd-mnist S45 atda
    - synd-mnist P20 tcl
    - synd-mnist P45 tcl
    - synd-mnist S20 tcl
    - synd-mnist S45 tcl
    - synd-mnist P20 co-tcl
    - synd-mnist P45 co-tcl
    - synd-mnist S20 co-tcl
    - synd-mnist S45 co-tcl
    - synd-mnist P20 co-atda
    - synd-mnist P45 co-atda
    - synd-mnist S20 co-atda
    - synd-mnist S45 co-atda
    - synd-mnist P20 bnet
    - synd-mnist P45 bnet
    - synd-mnist S20 bnet
    - synd-mnist S45 bnet
    - synd-mnist P20 source-only
    - synd-mnist P45 source-only
    - synd-mnist S20 source-only
    - synd-mnist S45 source-only
