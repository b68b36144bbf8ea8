include: _common_yaml
task: answer
output_type: generate_until
doc_to_target: answer
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 10
  do_sample: false
filter_list:
  - name: last-word
    filter:
      - function: regex
        regex_pattern: "(\\w+)"
        group_select: -1
      - function: take_first
metric_list:
  - metric: exact_match
    ignore_case: true
    regexes_to_ignore: [".* "]
