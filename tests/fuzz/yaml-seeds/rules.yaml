# One rule of each kind.
rename:
  transformer.blocks.*: decoder.layers.*
  decoder.*.*.self_attention: "*.attention.*"
  net: ""
layouts:
  '*.mlp.up.weight': slice(0, 1:1)
  '*.linear_qkv': zigzag(-2)
ignore:
  - '*.router.expert_bias'
  - größe
waive:
  - &padding
    cause: unmasked-padding
    reason: we train with the padded vocabulary on purpose
  - {<<: *padding, module: head, phase: forward}
