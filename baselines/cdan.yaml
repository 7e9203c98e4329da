# It extends DANN, so that a profile's weight for DANN holds here too.
label: CDAN
extends: dann
class_path: wudabench.methods.cdan.CDAN
