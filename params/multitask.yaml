# T0-style training: three tasks on synthetic case notes, each under one or two prompts, and a fourth held out.
max_length: 64
task:
  kind: text2text
  generation: {max_length: 16}
  sampling: {cap: 600}
  mixture:
    - name: relation
      <<: &notes {train: "example:icd10/notes-train.jsonl", dev: "example:icd10/notes-dev.jsonl[:40]", test: "example:icd10/notes-test.jsonl[:40]"}
      templates:
        - input: "{{ note }} How is {{ first.phrase }} related to {{ second.phrase }}?"
          target: "{{ relation | replace('_', ' ') }}"
          choices: [caused by, replaces, no relation]
        - input: "{{ note }} Did {{ second.phrase }} cause {{ first.phrase }}?"
          target: "{{ 'yes' if relation == 'caused_by' else 'no' }}"
          choices: ["yes", "no"]
    - name: answer
      <<: *notes
      input: "question: {{ question }} context: {{ note }}"
      target: answer
      metric: exact_match
    - name: chapter
      <<: *notes
      input: "Are {{ first.phrase }} and {{ second.phrase }} the same kind of illness?"
      target: "{{ 'yes' if chapters | length == 1 else 'no' }}"
      choices: ["yes", "no"]
    - name: ruled-out
      held_out: true
      test: example:icd10/notes-test.jsonl[40:80]
      templates:
        - input: "{{ note }} Was {{ second.phrase }} ruled out?"
          target: &ruled-out "{{ 'yes' if relation == 'replaces' else 'no' }}"
          choices: ["yes", "no"]
        - input: "{{ note }} Has the doctor dropped the idea of {{ second.phrase }}?"
          target: *ruled-out
          choices: ["yes", "no"]
teacher: {model: google/flan-t5-small, steps: 80, batch_size: 16, lr: 0.001}
distill:
  - {method: kd, student: 4+2x512, steps: 80, batch_size: 16}
goal: {min_speedup: 1.5}
