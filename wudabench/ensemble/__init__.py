"""A stacked ensemble with a label-noise model, and its adaptation to the target.

In reading order (docs/ensemble.md has the formulas):

- `fit`: the entry point, `fit_ensemble`, with near-duplicate removal and feature selection.
- `estimators`: the base estimators and their leave-one-out scores.
- `stacking`: the stacking weights and the label-noise transition matrix.
- `pair_noise`: a second initialisation of that matrix, by matching clusters to classes.
- `class_prior`: estimates of the target's class prior under label shift.
- `covariate_shift`: the shift score, the affine correction and the masking of features.
- `adaptation`: the steps of adaptation to the target, each with its label-free check.
- `text_adaptation`: adaptation for bags of words.
- `predictor`: the fitted classifier, and its serialisation.
- `distillation`: the removal of training samples from a classifier before it is saved.
"""
