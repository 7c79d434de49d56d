package testenv

import (
	"fmt"
	"slices"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
)

// Metric adds up the series of a metric that have all the label values. A histogram counts its observations.
// It returns false if there is no such series.
func Metric(from prometheus.Gatherer, name string, values ...string) (sum float64, found bool) {
	families, _ := from.Gather() // A collector that fails leaves its series out.
	for _, family := range families {
		for _, series := range family.GetMetric() {
			matched := 0
			for _, label := range series.GetLabel() {
				if slices.Contains(values, label.GetValue()) {
					matched++
				}
			}
			if family.GetName() == name && matched == len(values) {
				sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() + float64(series.GetHistogram().GetSampleCount())
				found = true
			}
		}
	}
	return sum, found
}

// AwaitMetric waits until a [Metric] exists and has the wanted value.
func AwaitMetric(t testing.TB, from prometheus.Gatherer, want float64, name string, values ...string) {
	t.Helper()
	var got float64
	var found bool
	defer func() {
		if !found || got != want {
			t.Logf("%s%v is %v (found: %v)", name, values, got, found)
		}
	}()
	Eventually(t, fmt.Sprint(name, values, " to be ", want), func() bool {
		got, found = Metric(from, name, values...)
		return found && got == want
	})
}
