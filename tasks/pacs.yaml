# Each domain of PACS as the target, with the other three pooled as the source.
extends: office31
tasks:
  pacs-art_painting:
    {source: [pacs-cartoon, pacs-photo, pacs-sketch], target: pacs-art_painting, label: →Art}
  pacs-cartoon:
    {source: [pacs-art_painting, pacs-photo, pacs-sketch], target: pacs-cartoon, label: →Cartoon}
  pacs-photo:
    {source: [pacs-art_painting, pacs-cartoon, pacs-sketch], target: pacs-photo, label: →Photo}
  pacs-sketch:
    {source: [pacs-art_painting, pacs-cartoon, pacs-photo], target: pacs-sketch, label: →Sketch}
noise: [none, S40, P40]

profiles:
  smoke:
    data:
      pacs-art_painting: toy-features-0
      pacs-cartoon: toy-features-1
      pacs-photo: toy-features-2
      pacs-sketch: toy-features-3
