extends: entropy.yaml
init_args: {weight: 0}
