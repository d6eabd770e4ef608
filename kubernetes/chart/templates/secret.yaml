{{- $name := printf "%s-keys" .Release.Name }}
{{- /* An upgrade keeps both, so that old and new pods reach each other, and clients go on working. */}}
{{- $old := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "busbw.labels" . | nindent 4 }}
data:
  id_rsa: {{ $old.id_rsa | default (genPrivateKey "ecdsa" | b64enc) }}
  token: {{ $old.token | default (randAlphaNum 48 | b64enc) }}
