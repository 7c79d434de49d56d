// Command strict reads Kubernetes manifests from standard input, and fails if one has a field that
// its kind lacks, a field twice, or a value of the wrong type. It prints them as one JSON array.
//
// It is a module of its own, so that Kubernetes's libraries stay out of Weir's dependencies.
package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	yamlutil "k8s.io/apimachinery/pkg/util/yaml"
	kubejson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"
)

// customResource is an object of the Prometheus operator. Only what every object has is checked.
type customResource struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              json.RawMessage `json:"spec"`
}

var kinds = map[string]func() any{
	"v1 ConfigMap":                            func() any { return new(corev1.ConfigMap) },
	"v1 Service":                              func() any { return new(corev1.Service) },
	"v1 PersistentVolumeClaim":                func() any { return new(corev1.PersistentVolumeClaim) },
	"apps/v1 Deployment":                      func() any { return new(appsv1.Deployment) },
	"policy/v1 PodDisruptionBudget":           func() any { return new(policyv1.PodDisruptionBudget) },
	"monitoring.coreos.com/v1 ServiceMonitor": func() any { return new(customResource) },
	"monitoring.coreos.com/v1 PrometheusRule": func() any { return new(customResource) },
}

func main() {
	var objects []json.RawMessage
	documents := yamlutil.NewYAMLReader(bufio.NewReader(os.Stdin))
	for {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			log.Fatal(err)
		}
		object, err := decode(document)
		if err != nil {
			log.Fatalf("%v, in:\n%s", err, document)
		}
		objects = append(objects, object)
	}
	if err := json.NewEncoder(os.Stdout).Encode(objects); err != nil {
		log.Fatal(err)
	}
}

// decode reads a manifest with the decoder that Kubernetes's API server uses for strict validation.
func decode(document []byte) (json.RawMessage, error) {
	text, err := yaml.YAMLToJSONStrict(document)
	if err != nil {
		return nil, err
	}
	var header metav1.TypeMeta
	if err := json.Unmarshal(text, &header); err != nil {
		return nil, err
	}
	newObject, known := kinds[header.APIVersion+" "+header.Kind]
	if !known {
		return nil, fmt.Errorf("unknown kind %s %s", header.APIVersion, header.Kind)
	}
	strictErrors, err := kubejson.UnmarshalStrict(text, newObject())
	return text, errors.Join(append(strictErrors, err)...)
}
