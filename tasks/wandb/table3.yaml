# Made by `wudabench sweep-file`.
name: 'Table 3: clean labels'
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
    - mnist-svhn none dan
    - mnist-svhn none dann
    - mnist-svhn none atda
    - mnist-svhn none bnet
    - mnist-svhn none source-only
    - svhn-mnist none dan
    - svhn-mnist none dann
    - svhn-mnist none atda
    - svhn-mnist none bnet
    - svhn-mnist none source-only
