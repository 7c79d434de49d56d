// Package adaptive lowers limits while a service reports that it is slow or failing, and raises them as
// it recovers.
//
// Each entry of the policy's adaptive section has a factor, which the engine applies to its rules' limits.
// controller.go works the factor out, as a pure function. Every replica hears the load reports and measures
// what it admits, but only the oldest takes the steps, and the others copy it. So all show the same limit,
// a new replica starts with the factor in force, and each change is one event.
package adaptive
