---
reference: [python, train.py, "a b"]
candidates:
- &first {name: one, command: 'it''s', timeout: none}
- <<: [*first]
  name: two
  command: >
    folded
    text
...
