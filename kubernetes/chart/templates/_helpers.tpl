{{- define "busbw.labels" -}}
app.kubernetes.io/name: busbw
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The first profile that the live cluster shows a sign of. */}}
{{- define "busbw.detect" -}}
{{- $found := list }}
{{- if .Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass" }}
  {{- if lookup "resource.k8s.io/v1" "DeviceClass" "" "roce.networking.k8s.aws" }}
    {{- $found = append $found "aws-gb300" }}
  {{- end }}
{{- end }}
{{- $nodes := list }}
{{- if not $found }}
  {{- $nodes = (lookup "v1" "Node" "" "").items }}
{{- end }}
{{- range $sign := list (list "vpc.amazonaws.com/efa" "aws-gb200") (list "nvidia.com/mlnxnics" "ncp-gb200") }}
  {{- range $nodes }}
    {{- if hasKey (dig "status" "allocatable" dict .) (first $sign) }}
      {{- $found = append $found (last $sign) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $key := "cloud.google.com/gke-accelerator" }}
{{- range $name, $profile := (.Files.Get "profiles.yaml" | fromYaml).profiles }}
  {{- range $nodes }}
    {{- if and $profile.gke (eq (dig "metadata" "labels" $key "" .) (dig "nodeSelector" $key "" $profile)) }}
      {{- $found = append $found $name }}
    {{- end }}
  {{- end }}
{{- end }}
{{- first $found | required "clusterProfile=auto found no cluster that it knows. Name a profile. (helm template sees a cluster only with --dry-run=server.)" }}
{{- end }}

{{/* The defaults, then the profile, then the top-level values. */}}
{{- define "busbw.profile" -}}
{{- $name := .Values.clusterProfile }}
{{- if eq $name "auto" }}
  {{- $name = include "busbw.detect" . }}
{{- end }}
{{- $table := .Files.Get "profiles.yaml" | fromYaml }}
{{- $profile := set $table.defaults "name" $name }}
{{- range $layer := list (get $table.profiles $name) .Values }}
  {{- range $key, $value := $layer }}
    {{- if has $key (list "podAnnotations" "nodeSelector" "resourceClaimTemplate") }}
      {{- range $inner, $setting := $value }}
        {{- $_ := set (get $profile $key) $inner $setting }}
      {{- end }}
    {{- else }}
      {{- $_ := set $profile $key $value }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $profile }}
{{- end }}

{{/* What GKE needs to give a pod the GPUs' NICs. It takes the profile. */}}
{{- define "busbw.gkeAnnotations" -}}
{{- $isTcpxo := eq .gke "tcpxo" }}
{{- if and $isTcpxo (ne (len .gkeNetworks) 8) }}
  {{- fail "gke-tcpxo needs gkeNetworks: the eight Networks of the GPUs' NICs, in order." }}
{{- end }}
{{- $interfaces := list (dict "interfaceName" "eth0" "network" "default") }}
{{- range $index, $network := .gkeNetworks }}
  {{- $interfaces = append $interfaces (dict "interfaceName" (printf "eth%d" (add $index (ternary 1 2 $isTcpxo))) "network" $network) }}
{{- end }}
networking.gke.io/default-interface: eth0
networking.gke.io/interfaces: {{ toJson $interfaces | quote }}
{{- if $isTcpxo }}
devices.gke.io/container.tcpxo-daemon: |
  {{- range until 8 }}
  - path: /dev/nvidia{{ . }}
  {{- end }}
  - path: /dev/nvidiactl
  - path: /dev/nvidia-uvm
  - path: /dev/dmabuf_import_helper
{{ end }}
{{- end }}
