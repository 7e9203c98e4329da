# Made by `wudabench sweep-file`.
name: 'Table 2: web images with natural noise'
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
    - bing-caltech256 none dan
    - bing-caltech256 none dann
    - bing-caltech256 none atda
    - bing-caltech256 none tcl
    - bing-caltech256 none co-tcl
    - bing-caltech256 none co-atda
    - bing-caltech256 none bnet
    - bing-caltech256 none source-only
    - bing-imagenet none dan
    - bing-imagenet none dann
    - bing-imagenet none atda
    - bing-imagenet none tcl
    - bing-imagenet none co-tcl
    - bing-imagenet none co-atda
    - bing-imagenet none bnet
    - bing-imagenet none source-only
    - bing-sun none dan
    - bing-sun none dann
    - bing-sun none atda
    - bing-sun none tcl
    - bing-sun none co-tcl
    - bing-sun none co-atda
    - bing-sun none bnet
    - bing-sun none source-only
