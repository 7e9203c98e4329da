# `extends` inherits DANN's arguments for each profile.
extends: dann
label: DANN, ordinary
class_path: ordinary_dann.py:OrdinaryDANN
