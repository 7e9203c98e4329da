# Made by `wudabench sweep-file`.
name: 'Table 1: digits'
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
    - synd-mnist P20 dan
    - synd-mnist P20 dann
    - synd-mnist P20 atda
    - synd-mnist P20 tcl
    - synd-mnist P20 co-tcl
    - synd-mnist P20 co-atda
    - synd-mnist P20 bnet
    - synd-mnist P20 source-only
    - synd-mnist P45 dan
    - synd-mnist P45 dann
    - synd-mnist P45 atda
    - synd-mnist P45 tcl
    - synd-mnist P45 co-tcl
    - synd-mnist P45 co-atda
    - synd-mnist P45 bnet
    - synd-mnist P45 source-only
    - synd-mnist S20 dan
    - synd-mnist S20 dann
    - synd-mnist S20 atda
    - synd-mnist S20 tcl
    - synd-mnist S20 co-tcl
    - synd-mnist S20 co-atda
    - synd-mnist S20 bnet
    - synd-mnist S20 source-only
    - synd-mnist S45 dan
    - synd-mnist S45 dann
    - synd-mnist S45 atda
    - synd-mnist S45 tcl
    - synd-mnist S45 co-tcl
    - synd-mnist S45 co-atda
    - synd-mnist S45 bnet
    - synd-mnist S45 source-only
    - mnist-synd P20 dan
    - mnist-synd P20 dann
    - mnist-synd P20 atda
    - mnist-synd P20 tcl
    - mnist-synd P20 co-tcl
    - mnist-synd P20 co-atda
    - mnist-synd P20 bnet
    - mnist-synd P20 source-only
    - mnist-synd P45 dan
    - mnist-synd P45 dann
    - mnist-synd P45 atda
    - mnist-synd P45 tcl
    - mnist-synd P45 co-tcl
    - mnist-synd P45 co-atda
    - mnist-synd P45 bnet
    - mnist-synd P45 source-only
    - mnist-synd S20 dan
    - mnist-synd S20 dann
    - mnist-synd S20 atda
    - mnist-synd S20 tcl
    - mnist-synd S20 co-tcl
    - mnist-synd S20 co-atda
    - mnist-synd S20 bnet
    - mnist-synd S20 source-only
    - mnist-synd S45 dan
    - mnist-synd S45 dann
    - mnist-synd S45 atda
    - mnist-synd S45 tcl
    - mnist-synd S45 co-tcl
    - mnist-synd S45 co-atda
    - mnist-synd S45 bnet
    - mnist-synd S45 source-only
